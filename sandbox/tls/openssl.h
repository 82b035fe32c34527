#pragma once

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <memory>
#include <string>

#include "common/error.h"

namespace tercet::sandbox {

struct OpenSslDeleter {
  void operator()(BIO* object) const { BIO_free(object); }
  void operator()(EVP_PKEY* object) const { EVP_PKEY_free(object); }
  void operator()(GENERAL_NAMES* object) const { GENERAL_NAMES_free(object); }
  void operator()(SSL* object) const { SSL_free(object); }
  void operator()(SSL_CTX* object) const { SSL_CTX_free(object); }
  void operator()(X509* object) const { X509_free(object); }
};

template <class Object>
using OpenSsl = std::unique_ptr<Object, OpenSslDeleter>;

// The first cause of this thread's latest failure, which is then forgotten.
inline std::string take_openssl_reason() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "the connection ended";
}

template <class Object>
OpenSsl<Object> own_openssl(Object* object) {
  if (object == nullptr) throw Error(Fault::internal, "OpenSSL failed: " + take_openssl_reason());
  return OpenSsl<Object>(object);
}

inline OpenSsl<SSL_CTX> make_tls_context(const SSL_METHOD* side) {
  OpenSsl<SSL_CTX> context = own_openssl(SSL_CTX_new(side));
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  // HTTP says itself where a message ends, and many clients close without a word.
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_RELEASE_BUFFERS);
  return context;
}

}  // namespace tercet::sandbox
