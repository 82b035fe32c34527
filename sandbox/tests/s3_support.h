#pragma once

#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstring>
#include <memory>
#include <random>
#include <string>

#include "common/error.h"
#include "common/fd.h"
#include "os/environment.h"
#include "remote/bucket.h"

namespace tercet::sandbox {

// A port of our own that refuses connections, or takes them and never answers.
struct DeadS3 {
  explicit DeadS3(bool frozen) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof(address);
    checked(bind(port.get(), reinterpret_cast<sockaddr*>(&address), length), "bind");
    checked(getsockname(port.get(), reinterpret_cast<sockaddr*>(&address), &length), "name a socket");
    if (frozen) checked(listen(port.get(), 64), "listen");
    bucket = std::make_shared<Bucket>("http://127.0.0.1:" + std::to_string(ntohs(address.sin_port)) + "/dead");
  }

  Fd port{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::shared_ptr<Bucket> bucket;
};

// Each test gets a prefix of its own in a real server's bucket.
class WithS3 : public testing::Test {
 protected:
  void SetUp() override {
    const std::string given = environment_value("TERCET_TEST_S3");
    if (given.empty()) GTEST_SKIP() << "it needs S3, so e2e/test_storage.py runs it";
    url = given + '/' + to_hex(random_bytes(8));
    bucket = std::make_shared<Bucket>(url);
    bucket->prepare();
  }

  std::uint64_t below(std::uint64_t limit) { return random() % limit; }

  std::string noise(std::size_t size) {
    std::string bytes(size + 8, '\0');
    for (std::size_t at = 0; at < size; at += 8) {
      const std::uint64_t word = random();
      std::memcpy(&bytes[at], &word, 8);
    }
    bytes.resize(size);
    return bytes;
  }

  std::string url;
  std::shared_ptr<Bucket> bucket;
  std::mt19937_64 random{11};  // NOLINT(bugprone-random-generator-seed): so that a failure repeats
};

}  // namespace tercet::sandbox
