#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "remote/bucket_address.h"
#include "remote/http_client.h"

namespace tercet::sandbox {

struct BucketTotals {
  std::uint64_t requests = 0;  // each try counts
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

// The objects under one prefix of an S3 bucket. Thread-safe.
//
// A request that fails is tried a few more times. Then, or after 14 s in which no byte has moved, it throws
// Fault::unavailable with the cause. A server that has taken a large upload gets longer to store it.
class Bucket {
 public:
  struct Object {
    std::string key;
    std::uint64_t size = 0;
    std::chrono::system_clock::time_point modified;
  };
  // Says that nobody waits for the answer any more. The request then ends within a second, as a failure.
  using Abandoned = std::function<bool()>;

  explicit Bucket(const std::string& url) : address_(url) {}

  // Makes the bucket if it is missing and `may_make`. Credentials that are refused, or a wrong region, are
  // Fault::invalid.
  void prepare(bool may_make = true);

  void put(const std::string& key, std::string_view bytes);
  void put_file(const std::string& key, int file);  // all of it, wherever its position is

  // Nothing, or false, if there is no such object.
  std::optional<std::string> get(const std::string& key);
  bool get_file(const std::string& key, int file);
  // Shorter if the object ends first.
  std::optional<std::string> get_range(const std::string& key, std::uint64_t offset, std::uint64_t length,
                                       const Abandoned& abandoned = {});
  std::optional<std::string> get_end(const std::string& key, std::uint64_t length);
  bool has(const std::string& key);

  // One try, of 5 s at most, so that it cannot take effect much later. A missing object is no error.
  void remove(const std::string& key);
  void list(const std::string& prefix, const std::function<void(const Object&)>& visit);

  BucketTotals totals() const { return {requests_, bytes_sent_, bytes_received_}; }
  bool is_failing() const { return failing_; }  // the last request that ended has failed

 private:
  struct Request;
  class Attempt;

  std::string url_of(const Request& request) const;
  Answer send(const Request& request);
  std::optional<std::string> get_part(const std::string& key, const std::string& range, const Abandoned& abandoned);
  void put_in_parts(const std::string& key, int file, std::uint64_t size);

  const BucketAddress address_;
  HttpClient http_;
  std::atomic<bool> failing_ = false;
  std::atomic<std::uint64_t> requests_ = 0;
  std::atomic<std::uint64_t> bytes_sent_ = 0;
  std::atomic<std::uint64_t> bytes_received_ = 0;
};

}  // namespace tercet::sandbox
