#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "common/http.h"

namespace tercet::sandbox {

struct Reply {
  int status = 204;
  std::string json{};
  HttpHeaders headers{};
};

// Remembers the latest successes by their Idempotency-Key, so that a retry does not make a second sandbox.
class ReplyCache {
 public:
  explicit ReplyCache(std::size_t capacity) : capacity_(capacity) {}

  // A retry waits for the attempt before it. The same key on another request is HttpError 422.
  Reply once(const std::string& key, std::string_view request, const std::function<Reply()>& attempt);

 private:
  struct Entry {
    std::string request_digest;
    std::optional<Reply> reply;  // unset while an attempt runs
  };

  std::size_t capacity_;
  std::mutex mutex_;
  std::condition_variable attempt_ended_;
  std::map<std::string, Entry> entries_;
  std::deque<std::string> oldest_first_;
};

}  // namespace tercet::sandbox
