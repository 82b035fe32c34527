#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/http.h"
#include "manager/manager.h"

namespace tercet::sandbox {

// Finds the sandbox whose token has signed a file's URL: with E2B_SANDBOX_URL set, the SDK's name none. Thread-safe.
//
// Anyone can ask, and a fleet's tokens are all of its records. So those are remembered, and read again only at a pace.
class Signers {
 public:
  explicit Signers(const Manager& manager) : manager_(manager) {}

  std::optional<std::string> find(const HttpRequest& request);

 private:
  struct Signer {
    std::string id;
    std::string token;
  };
  struct Reading {
    Deadline begun;
    std::vector<Signer> signers;
  };

  std::shared_ptr<const Reading> latest();
  std::shared_ptr<const Reading> begun_after(Deadline time);

  const Manager& manager_;
  std::mutex reading_;  // held while etcd is read; guards the next
  Deadline next_reading_;
  std::mutex mutex_;
  std::shared_ptr<const Reading> latest_ = std::make_shared<const Reading>();
};

}  // namespace tercet::sandbox
