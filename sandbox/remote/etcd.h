#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/json.h"
#include "remote/http_client.h"

namespace tercet::sandbox {

// A client of etcd's version 3 API, through its JSON gateway. Thread-safe.
//
// A request that fails is repeated at the next server, so one that took effect may be seen to fail its conditions.
// One that throws Fault::unavailable may have taken effect, or may still do so.
class Etcd {
 public:
  struct Entry {
    std::string key;
    std::string value;
    std::int64_t revision = 0;  // of its last change
  };

  // A key that ends in a slash stands for all that start with it. A missing key has revision 0, and no value at all.
  struct Condition {
    enum class Test : std::uint8_t { revision_is, exists, value_is, value_above, value_below };
    std::string key;
    Test test = Test::revision_is;
    std::string value{};
    std::int64_t revision = 0;
  };

  struct Operation {
    enum class Verb : std::uint8_t { get, put, erase };
    Verb verb;
    std::string key;
    std::string value{};
    std::int64_t lease = 0;
  };

  struct Outcome {
    bool held = false;
    std::int64_t revision = 0;
    std::vector<std::optional<Entry>> found;  // for each `get` that ran
  };

  struct Totals {
    std::uint64_t requests = 0;
    std::uint64_t writes = 0;
    std::uint64_t bytes_sent = 0;
    std::uint64_t bytes_received = 0;
  };

  static Condition absent(std::string key) { return {std::move(key)}; }
  static Condition present(std::string key) { return {std::move(key), Condition::Test::exists}; }
  static Condition unchanged(std::string key, std::int64_t revision) {
    return {.key = std::move(key), .revision = revision};
  }
  static Operation get(std::string key) { return {Operation::Verb::get, std::move(key)}; }
  static Operation put(std::string key, std::string value = "", std::int64_t lease = 0) {
    return {Operation::Verb::put, std::move(key), std::move(value), lease};
  }
  static Operation erase(std::string key) { return {Operation::Verb::erase, std::move(key)}; }

  // `urls` are the servers of one cluster, with commas between. Their path, if any, and `prefix` go before every key.
  // Credentials come from the variables that etcdctl reads.
  Etcd(const std::string& urls, const std::string& prefix);

  Outcome transact(const std::vector<Condition>& conditions, const std::vector<Operation>& then,
                   const std::vector<Operation>& otherwise = {});
  std::optional<Entry> read(const std::string& key) { return transact({}, {get(key)}).found.at(0); }
  std::vector<Entry> read_each(const std::vector<std::string>& keys);  // those that exist
  // The keys that start with `prefix`, in order, as they were at one instant.
  void scan(const std::string& prefix, const std::function<void(Entry)>& take, std::size_t most = SIZE_MAX);
  std::vector<std::string> names_under(const std::string& prefix, std::size_t most = SIZE_MAX);  // without it

  std::int64_t grant(std::chrono::seconds life);
  // How long the lease now lasts: 0 if it has ended. `limit` is for each server.
  std::chrono::seconds renew(std::int64_t lease, std::chrono::milliseconds limit);
  void revoke(std::int64_t lease);

  std::string first_host() const;
  Totals totals() const;

 private:
  Json call(const char* path, const Json& request, std::chrono::milliseconds limit);
  Answer post(const std::string& url, const std::string& body, std::chrono::milliseconds limit, bool with_token);
  Answer post_as_user(const std::string& server, const char* path, const std::string& body,
                      std::chrono::milliseconds limit);
  Json encode_key(const std::string& key) const;
  Json encode(const Condition& condition) const;
  Json encode(const std::vector<Operation>& operations) const;
  Entry decode(const Json& entry) const;

  std::vector<std::string> servers_;
  std::string prefix_;
  HttpClient http_;
  std::atomic<std::size_t> favoured_ = 0;
  mutable std::mutex mutex_;
  std::string token_;
  Totals totals_;
};

}  // namespace tercet::sandbox
