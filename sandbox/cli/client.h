#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "common/http.h"
#include "common/json.h"

namespace tercet::sandbox {

struct Endpoint {
  std::string api_url;
  std::string sandbox_url;
  std::string key;

  // From E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY. There is no default server.
  static Endpoint from_environment();
};

struct Transfer {
  std::string method;
  std::string url;
  HttpHeaders headers{};
  std::string body{};
  int body_file = -1;  // is sent instead, to its end
  // Takes a successful answer as it comes. Otherwise the answer is returned.
  std::function<void(std::string_view)> on_bytes{};
  std::function<bool()> abandoned{};  // asked about once a second
  std::chrono::seconds limit{0};      // 0: none
};

// One kept-alive connection, for one thread. An answer that is not a success is thrown as an HttpError.
class Client {
 public:
  explicit Client(Endpoint endpoint);

  const Endpoint& endpoint() const { return endpoint_; }
  std::string perform(const Transfer& transfer);
  std::string answer_header(const char* name) const;  // of the latest answer

  Transfer control_transfer(const std::string& method, const std::string& path) const;
  Json control(const std::string& method, const std::string& path);
  Json control(const std::string& method, const std::string& path, const Json& body);

 private:
  Endpoint endpoint_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

std::string sandbox_path(const std::string& id);

// What is needed to reach one sandbox's commands and files.
struct GuestAccess {
  Endpoint endpoint;
  std::string sandbox_id;
  std::string access_token;
  std::string user;  // empty: the image's own

  static GuestAccess look_up(Client& client, const std::string& sandbox_id, const std::string& user);

  Transfer file_transfer(const std::string& method, const std::string& path) const;
  // A Connect call, such as "process.Process/List".
  Transfer call_transfer(const std::string& procedure, const Json& message) const;
};

}  // namespace tercet::sandbox
