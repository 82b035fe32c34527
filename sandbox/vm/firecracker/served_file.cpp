#include "vm/firecracker/served_file.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <linux/fuse.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "vm/firecracker/mounts.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint32_t kFuseMinorVersion = 31;
constexpr std::uint32_t kMostTransferBytes = 128 << 10;
constexpr std::uint32_t kReadAheadBytes = 64 << 10;
constexpr std::size_t kJournalBytes = kMostTransferBytes + 4096;
constexpr std::chrono::seconds kOverdueTransfer{20};
constexpr std::uint32_t kNoFlushOnClose = 1 << 5;  // FOPEN_NOFLUSH: a VMM can end while no server runs
constexpr int kPopulateForWriting = 23;            // MADV_POPULATE_WRITE

// An answer that is an error number, and nothing to report.
struct FuseRefusal : std::exception {
  explicit FuseRefusal(int error) : number(error) {}
  int number;
};

template <class Part>
Part fuse_part(const char* bytes) {
  Part part;
  std::memcpy(&part, bytes, sizeof(part));
  return part;
}

template <class Part>
std::size_t put_fuse_part(char* into, const Part& part) {
  std::memcpy(into, &part, sizeof(part));
  return sizeof(part);
}

ServedFile::Connection new_fuse_connection() {
  ServedFile::Connection connection{open_file("/dev/fuse", O_RDWR | O_NONBLOCK), memory_file("journal")};
  checked(ftruncate(connection.journal.get(), kJournalBytes), "size a journal");
  return connection;
}

// Its pages are present, since the kernel would not fault them in for a process that is being killed.
char* map_journal(const Fd& journal) {
  void* pages = mmap(nullptr, kJournalBytes, PROT_READ | PROT_WRITE, MAP_SHARED, journal.get(), 0);
  if (pages == MAP_FAILED) throw_errno("map a journal");
  madvise(pages, kJournalBytes, kPopulateForWriting);
  return static_cast<char*>(pages);
}

}  // namespace

ServedFile::ServedFile(Contents contents, std::optional<Connection> adopted)
    : contents_(std::move(contents)),
      connection_(adopted ? std::move(*adopted) : new_fuse_connection()),
      anchor_(adopted ? Fd() : mount()),
      stop_(checked(eventfd(0, EFD_CLOEXEC), "create an event")),
      request_(map_journal(connection_.journal), [](char* pages) { munmap(pages, kJournalBytes); }),
      reply_(sizeof(fuse_out_header) + kMostTransferBytes),
      thread_([this] { serve(); }) {}

ServedFile::~ServedFile() {
  eventfd_write(stop_.get(), 1);
  lose_patience();
  thread_.join();
}

Fd ServedFile::mount() const {
  return detached_mount("fuse", {{"fd", std::to_string(connection_.device.get())},
                                 {"rootmode", "100000"},
                                 {"user_id", "0"},
                                 {"group_id", "0"},
                                 {"max_read", std::to_string(kMostTransferBytes)},
                                 {"allow_other", ""}});
}

std::optional<Error> ServedFile::obstacle() const {
  const std::scoped_lock lock(mutex_);
  if (!obstacle_ && Clock::now() > overdue_at_) return Error(Fault::unavailable, "the guest's disk does not answer");
  return obstacle_;
}

void ServedFile::serve() noexcept {
  // The kernel ignores a second answer to a request.
  if (fuse_part<fuse_in_header>(request_.get()).len > 0) answer();
  std::array<pollfd, 2> watched{{{connection_.device.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}}};
  while (poll(watched.data(), watched.size(), -1) < 0 || watched[1].revents == 0) {
    if (read(connection_.device.get(), request_.get(), kJournalBytes) > 0)
      answer();
    else if (errno == ENODEV)
      return;  // its last user has gone
  }
}

void ServedFile::answer() {
  const auto request = fuse_part<fuse_in_header>(request_.get());
  fuse_out_header header{.len = sizeof(header), .unique = request.unique};
  try {
    header.len += perform(request.opcode, request_.get() + sizeof(request), reply_.data() + sizeof(header));
  } catch (const FuseRefusal& refusal) {
    header.error = -refusal.number;
  } catch (const std::exception& error) {
    if (wait_for(stop_.get(), POLLIN, Clock::now())) return;  // it stays in the journal
    spdlog::error("a file of a VMM failed: {}", error.what());
    header.error = -EIO;
  }
  put_fuse_part(reply_.data(), header);
  if (write(connection_.device.get(), reply_.data(), header.len) < 0 && errno != ENOENT)
    spdlog::debug("the kernel took no answer to the FUSE request {}", request.opcode);
  put_fuse_part(request_.get(), fuse_in_header{});
}

std::size_t ServedFile::perform(std::uint32_t opcode, const char* arguments, char* result) {
  const bool writable = static_cast<bool>(contents_.write);
  switch (opcode) {
    case FUSE_INIT:
      return put_fuse_part(result, fuse_init_out{.major = FUSE_KERNEL_VERSION,
                                                 .minor = kFuseMinorVersion,
                                                 .max_readahead = kReadAheadBytes,
                                                 .flags = FUSE_ASYNC_READ | FUSE_BIG_WRITES,
                                                 .max_write = kMostTransferBytes});
    case FUSE_SETATTR:  // Firecracker sets a file's size to what it is
      if (!writable) throw FuseRefusal(EROFS);
      [[fallthrough]];
    case FUSE_GETATTR:
      return put_fuse_part(
          result,
          fuse_attr_out{.attr_valid = INT32_MAX,
                        .attr = {.ino = FUSE_ROOT_ID, .size = contents_.size, .mode = S_IFREG | 0666, .nlink = 1}});
    case FUSE_OPEN:
      if (!writable && (fuse_part<fuse_open_in>(arguments).flags & O_ACCMODE) != O_RDONLY) throw FuseRefusal(EROFS);
      return put_fuse_part(
          result, fuse_open_out{.open_flags = kNoFlushOnClose | (writable ? FOPEN_DIRECT_IO : FOPEN_KEEP_CACHE)});
    case FUSE_READ: {
      if (!contents_.read) throw FuseRefusal(EINVAL);
      const auto asked = fuse_part<fuse_read_in>(arguments);
      const std::uint64_t left = contents_.size - std::min<std::uint64_t>(asked.offset, contents_.size);
      const auto length = std::min<std::uint64_t>({asked.size, kMostTransferBytes, left});
      persist([&] { contents_.read({result, length}, asked.offset, impatience_.get_token()); });
      return length;
    }
    case FUSE_WRITE: {
      const auto given = fuse_part<fuse_write_in>(arguments);
      if (!writable || given.offset > contents_.writable_size || given.size > contents_.writable_size - given.offset)
        throw FuseRefusal(EFBIG);
      persist([&] { contents_.write({arguments + sizeof(given), given.size}, given.offset); });
      return put_fuse_part(result, fuse_write_out{.size = given.size});
    }
    case FUSE_RELEASE:
      return 0;
    default:  // the kernel asks no more, and takes a flush or a sync as done
      throw FuseRefusal(ENOSYS);
  }
}

void ServedFile::persist(const std::function<void()>& transfer) {
  const auto note = [&](std::optional<Error> obstacle, Deadline overdue_at = kNoDeadline) {
    const std::scoped_lock lock(mutex_);
    obstacle_ = std::move(obstacle);
    overdue_at_ = overdue_at;
  };
  note(std::nullopt, Clock::now() + kOverdueTransfer);
  for (;;) {
    try {
      transfer();
      note(std::nullopt);
      return;
    } catch (const Error& error) {
      const bool may_pass = error.fault() == Fault::no_space || error.fault() == Fault::unavailable;
      const bool waits = may_pass && contents_.patient && !impatience_.stop_requested();
      note(waits ? std::optional(error) : std::nullopt);
      if (!waits || wait_for(stop_.get(), POLLIN, Clock::now() + std::chrono::milliseconds(200))) throw;
    }
  }
}

}  // namespace tercet::sandbox
