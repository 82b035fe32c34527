#pragma once

#include <string>

#include "tls/openssl.h"

namespace tercet::sandbox {

struct PemFile {
  std::string name;
  std::string text;

  bool operator==(const PemFile&) const = default;
};

// The SHA-256 of its public key (SubjectPublicKeyInfo), in hexadecimal.
std::string key_fingerprint(const X509* certificate);

// A certificate with its chain and its key, ready to serve.
class TlsIdentity {
 public:
  // Fault::invalid names the file and says what is wrong with it.
  TlsIdentity(const PemFile& certificates, const PemFile& key);

  SSL_CTX* context() const { return context_.get(); }
  const std::string& fingerprint() const { return fingerprint_; }
  bool is_current() const;
  std::string certified_host(const std::string& preferred) const;

 private:
  X509* certificate() const { return SSL_CTX_get0_certificate(context()); }

  OpenSsl<SSL_CTX> context_ = make_tls_context(TLS_server_method());
  std::string fingerprint_;
};

}  // namespace tercet::sandbox
