#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "common/error.h"

namespace tercet::agent {

enum class ModelFailure : std::uint8_t {
  unreachable,       // no connection, a timeout, or a reply that broke off
  busy,              // 408, 409, 429 and 5xx: loading, overloaded or restarting
  context_overflow,  // a shorter prompt would do
  unparsed_output,   // the server could not read its own model's output; another sample may do
  rejected,          // a wrong key, model, path or request
  malformed,         // what came back is not a chat completion, or is too large
};

// Fault::unavailable if the same request may work later, and otherwise Fault::invalid.
class ModelError : public Error {
 public:
  ModelError(ModelFailure failure, const std::string& message, std::optional<std::chrono::seconds> retry_after = {})
      : Error(is_retryable(failure) ? Fault::unavailable : Fault::invalid, message),
        failure_(failure),
        retry_after_(retry_after) {}

  ModelFailure failure() const { return failure_; }
  std::optional<std::chrono::seconds> retry_after() const { return retry_after_; }

 private:
  static bool is_retryable(ModelFailure failure) {
    return failure == ModelFailure::unreachable || failure == ModelFailure::busy;
  }

  ModelFailure failure_;
  std::optional<std::chrono::seconds> retry_after_;
};

}  // namespace tercet::agent
