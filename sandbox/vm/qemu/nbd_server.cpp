#include "vm/qemu/nbd_server.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <string>

#include "common/error.h"
#include "os/unix_socket.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint64_t kOptionReplyMagic = 0x3e889045565a9;
constexpr std::uint32_t kRequestMagic = 0x25609513;
constexpr std::uint32_t kReplyMagic = 0x67446698;
constexpr std::uint16_t kFixedNewStyleWithoutZeroes = 3;
constexpr std::uint16_t kHasFlags = 1;
constexpr std::uint32_t kExportNameOption = 1;
constexpr std::uint32_t kUnsupportedOption = 0x80000001;
constexpr std::uint16_t kReadCommand = 0;
constexpr std::uint16_t kWriteCommand = 1;
constexpr std::size_t kReplyBytes = 16;
constexpr std::uint32_t kMostOptionBytes = 4096;
constexpr std::uint32_t kMostRequestBytes = 32 << 20;  // the protocol's default

std::string big_endian(std::uint64_t value, int bytes) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(value >> (8 * bytes));
  return text;
}

std::uint64_t number_at(std::span<const char> message, std::size_t offset, std::size_t bytes) {
  std::uint64_t value = 0;
  for (const unsigned char byte : message.subspan(offset, bytes)) value = value << 8 | byte;
  return value;
}

// Declines every option until the client falls back to the simplest one.
void negotiate(int client) {
  send_all(client, "NBDMAGICIHAVEOPT" + big_endian(kFixedNewStyleWithoutZeroes, 2), kNoDeadline);
  std::array<char, 4> client_flags{};
  receive_all(client, client_flags, kNoDeadline);
  for (;;) {
    std::array<char, 16> header{};
    receive_all(client, header, kNoDeadline);
    const std::uint64_t option = number_at(header, 8, 4);
    const std::uint64_t length = number_at(header, 12, 4);
    if (length > kMostOptionBytes) throw Error(Fault::invalid, "an NBD option is too long");
    std::string ignored(length, '\0');
    receive_all(client, ignored, kNoDeadline);
    if (option == kExportNameOption) break;
    send_all(
        client,
        big_endian(kOptionReplyMagic, 8) + big_endian(option, 4) + big_endian(kUnsupportedOption, 4) + big_endian(0, 4),
        kNoDeadline);
  }
  send_all(client, big_endian(NbdServer::kExportBytes, 8) + big_endian(kHasFlags, 2), kNoDeadline);
}

}  // namespace

NbdServer::NbdServer(const std::filesystem::path& socket, std::shared_ptr<Disk> disk)
    : listener_(listen_at(socket)), disk_(std::move(disk)), thread_([this] { accept_clients(); }) {}

NbdServer::~NbdServer() {
  {
    const std::scoped_lock lock(mutex_);
    stop_.request_stop();
    shutdown(listener_.get(), SHUT_RDWR);
    if (client_) shutdown(client_.get(), SHUT_RDWR);
  }
  thread_.join();
}

void NbdServer::insert(std::shared_ptr<Disk> disk) {
  const std::scoped_lock lock(mutex_);
  disk_ = std::move(disk);
}

void NbdServer::accept_clients() {
  for (;;) {
    Fd accepted(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    const int client = accepted.get();
    {
      const std::scoped_lock lock(mutex_);
      if (stop_.stop_requested()) return;
      client_ = std::move(accepted);
    }
    try {
      if (client < 0) throw_errno("accept");
      negotiate(client);
      serve_requests(client);
    } catch (const std::exception& error) {
      spdlog::debug("a disk's connection ended: {}", error.what());
    }
    if (client < 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(50));  // out of descriptors, for now
    else
      shutdown(client, SHUT_RDWR);
  }
}

void NbdServer::serve_requests(int client) {
  for (;;) {
    std::array<char, 28> request{};
    receive_all(client, request, kNoDeadline);
    const std::uint64_t command = number_at(request, 6, 2);
    const std::uint64_t length = number_at(request, 24, 4);
    if (number_at(request, 0, 4) != kRequestMagic || length > kMostRequestBytes || command > kWriteCommand) return;

    const auto reply = std::make_unique_for_overwrite<char[]>(kReplyBytes + length);  // NOLINT(*-avoid-c-arrays)
    const std::span<char> bytes(reply.get() + kReplyBytes, length);
    if (command == kWriteCommand) receive_all(client, bytes, kNoDeadline);
    const std::uint32_t error = transfer(command == kWriteCommand, bytes, number_at(request, 16, 8));

    const std::string header = big_endian(kReplyMagic, 4) + big_endian(error, 4) + std::string(&request[8], 8);
    header.copy(reply.get(), kReplyBytes);
    send_all(client, {reply.get(), kReplyBytes + (command == kReadCommand && error == 0 ? length : 0)}, kNoDeadline);
  }
}

std::uint32_t NbdServer::transfer(bool is_write, std::span<char> bytes, std::uint64_t start) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Disk> disk = disk_;
  lock.unlock();
  if (start > kExportBytes || (is_write && (!disk || start + bytes.size() > disk->size()))) return EINVAL;
  try {
    if (is_write)
      disk->write({bytes.data(), bytes.size()}, start);
    else if (disk)
      disk->read(bytes, start, stop_.get_token());
    else
      std::ranges::fill(bytes, '\0');
    return 0;
  } catch (const Error& error) {
    if (error.fault() == Fault::no_space) return ENOSPC;  // QEMU holds the guest, and repeats the write later
    if (stop_.stop_requested()) throw;                    // unanswered, so that QEMU asks whoever serves it next
    spdlog::error("a guest's disk failed: {}", error.what());
    return EIO;
  }
}

}  // namespace tercet::sandbox
