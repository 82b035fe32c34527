#include "net/requested_name.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <memory>

#include "common/encoding.h"
#include "common/error.h"
#include "common/http_wire.h"

namespace tercet::sandbox {
namespace {

// The extension is a list's length (2 bytes), a kind (1), a name's length (2) and the name. It may hold only one.
int note_server_name(SSL* session, int* /*alert*/, void* /*unused*/) {
  const unsigned char* bytes = nullptr;
  std::size_t size = 0;
  if (SSL_client_hello_get0_ext(session, TLSEXT_TYPE_server_name, &bytes, &size) == 1 && size > 5 &&
      bytes[2] == TLSEXT_NAMETYPE_host_name && bytes[3] * 256U + bytes[4] == size - 5)
    *static_cast<std::string*>(SSL_get_app_data(session)) = std::string(bytes + 5, bytes + size);
  return SSL_CLIENT_HELLO_RETRY;  // the handshake is the real server's to finish
}

SSL_CTX* hello_reading_context() {
  static SSL_CTX* const context = [] {
    SSL_CTX* made = SSL_CTX_new(TLS_server_method());
    if (made == nullptr) throw Error(Fault::internal, "cannot set up OpenSSL");
    SSL_CTX_set_client_hello_cb(made, note_server_name, nullptr);
    return made;
  }();
  return context;
}

}  // namespace

std::string name_in_http_request(const ClientBytes& read) try {
  const HttpHead head = HttpReader(read).read_request();
  const std::string host = head.headers.get("Host");
  // A server might go by a second Host, or by a whole URL as the target.
  const bool is_ambiguous =
      std::ranges::count_if(head.headers,
                            [](const HttpField& field) { return equal_in_any_case(field.first, "Host"); }) > 1 ||
      !(head.target.starts_with('/') || head.target == "*" || head.target.starts_with("http://" + host + '/'));
  const std::size_t colon = std::min(host.find(':'), host.size());
  const bool has_odd_port = colon < host.size() && !parse_integer(std::string_view(host).substr(colon + 1));
  return is_ambiguous || has_odd_port ? "" : host.substr(0, colon);
} catch (const HttpError&) {
  return "";
}

std::string name_in_tls_hello(const ClientBytes& read) {
  const std::unique_ptr<SSL, decltype(&SSL_free)> session(SSL_new(hello_reading_context()), SSL_free);
  if (!session) throw Error(Fault::internal, "cannot set up OpenSSL");
  std::string name;
  SSL_set_app_data(session.get(), &name);
  SSL_set_bio(session.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_null()));
  std::array<char, 4096> block{};
  while (const std::size_t count = read(block)) {
    BIO_write(SSL_get_rbio(session.get()), block.data(), static_cast<int>(count));
    const int outcome = SSL_get_error(session.get(), SSL_accept(session.get()));
    ERR_clear_error();
    if (outcome != SSL_ERROR_WANT_READ) break;
  }
  return name;
}

}  // namespace tercet::sandbox
