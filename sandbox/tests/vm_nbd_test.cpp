#include <gtest/gtest.h>

#include <array>
#include <random>

#include "common/scratch_folder.h"
#include "os/unix_socket.h"
#include "vm/qemu/nbd_server.h"

namespace tercet::sandbox {
namespace {

using namespace std::string_literals;

// QEMU is the client in the end-to-end tests. Here it is a VMM that has gone wrong.
class Nbd : public testing::Test {
 protected:
  static Deadline soon() { return Clock::now() + std::chrono::seconds(60); }

  std::string receive(std::size_t size) const {
    std::string bytes(size, '\0');
    receive_all(client.get(), bytes, soon());
    return bytes;
  }

  void open_export() {
    client = connect_to(folder.path / "disk");
    EXPECT_EQ(receive(18), "NBDMAGICIHAVEOPT\0\3"s);
    send_all(client.get(), "\0\0\0\3IHAVEOPT\0\0\0\1\0\0\0\0"s, soon());
    receive(10);
  }

  static std::string request(char command, std::uint64_t start, std::uint32_t length) {
    std::string bytes = "\x25\x60\x95\x13\0\0\0"s + command + "handle..";
    for (int shift = 56; shift >= 0; shift -= 8) bytes += static_cast<char>(start >> shift);
    for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(length >> shift);
    return bytes;
  }

  int error_of(const std::string& message) const {
    send_all(client.get(), message, soon());
    return receive(16)[7];
  }

  ScratchFolder folder{testing::TempDir()};
  NbdServer server{folder.path / "disk", std::make_shared<Disk>(folder.path, 100, ExtentMap{})};
  Fd client;
};

TEST_F(Nbd, WritesEndWithTheDisk) {
  open_export();
  EXPECT_EQ(error_of(request(1, 97, 3) + "abc"), 0);
  EXPECT_EQ(error_of(request(1, 98, 3) + "xyz"), EINVAL);
  EXPECT_EQ(error_of(request(1, UINT64_MAX - 1, 3) + "xyz"), EINVAL);
  EXPECT_EQ(error_of(request(0, 96, 5)), 0);
  EXPECT_EQ(receive(5), "\0abc\0"s);
}

TEST_F(Nbd, ARequestPastTheLimitEndsTheConnection) {
  open_export();
  send_all(client.get(), request(0, 0, UINT32_MAX), soon());
  std::array<char, 1> byte{};
  EXPECT_EQ(receive_some(client.get(), byte, soon()), 0);
}

TEST_F(Nbd, MangledRequestsLeaveItServing) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): so that a failure repeats
  for (int trial = 0; trial < 300; ++trial) {
    open_export();
    std::string message = request(0, 10, 20);
    message[random() % message.size()] = static_cast<char>(random());
    send_all(client.get(), message.substr(0, trial % 2 == 0 ? message.size() : random() % message.size()), soon());
  }
  open_export();
  EXPECT_EQ(error_of(request(0, 0, 1)), 0);
}

}  // namespace
}  // namespace tercet::sandbox
