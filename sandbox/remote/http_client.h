#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/http.h"

namespace tercet::sandbox {

struct Transfer {
  std::string method;
  std::string url;
  HttpHeaders headers{};
  std::string body{};
  int body_file = -1;  // is sent instead, to its end
  // Takes a successful answer as it comes. Otherwise the answer is returned.
  std::function<void(std::string_view)> on_bytes{};
  std::function<bool()> abandoned{};         // asked about once a second
  std::chrono::milliseconds limit{0};        // 0: none
  std::function<void(void* curl)> adjust{};  // sets further options of libcurl's
};

struct Answer {
  int status = 0;  // 0 if none came
  HttpHeaders headers;
  std::string body;
  std::string failure;  // why it is missing or cut short
};

// Keeps connections alive between transfers. Thread-safe.
class HttpClient {
 public:
  Answer perform(const Transfer& transfer);  // throws only what the transfer's own functions throw

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;
  Handle take_handle();

  std::mutex mutex_;
  std::vector<Handle> idle_;
};

}  // namespace tercet::sandbox
