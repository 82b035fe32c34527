#pragma once

#include <string>

#include "common/json.h"
#include "remote/http_client.h"

namespace tercet::sandbox {

struct Endpoint {
  std::string api_url;
  std::string sandbox_url;
  std::string key;

  // From E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY. There is no default server.
  static Endpoint from_environment();
};

// One kept-alive connection, for one thread. An answer that is not a success is thrown as an HttpError.
class Client {
 public:
  explicit Client(Endpoint endpoint) : endpoint_(std::move(endpoint)) {}

  const Endpoint& endpoint() const { return endpoint_; }
  std::string perform(const Transfer& transfer);
  std::string answer_header(const char* name) const { return answer_headers_.get(name); }  // of the latest answer

  Transfer control_transfer(const std::string& method, const std::string& path) const;
  Json control(const std::string& method, const std::string& path);
  Json control(const std::string& method, const std::string& path, const Json& body);

 private:
  Endpoint endpoint_;
  HttpClient http_;
  HttpHeaders answer_headers_;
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
