#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "common/http_server.h"

namespace tercet::sandbox {

// A server's certificate and key, from PEM files. When the files change, new connections get the new pair. Thread-safe.
class TlsServer {
 public:
  // Fault::invalid names the file and says what is wrong with it.
  TlsServer(const std::filesystem::path& certificates, const std::filesystem::path& key);
  ~TlsServer();

  // For an HttpServer that ends before this does.
  HttpServer::Encryption encryption();
  // The SHA-256 of the present public key, in hexadecimal. connect_tls reaches this server by any that it has had, so
  // a renewal breaks no pin.
  std::string fingerprint();
  // `preferred` if the certificate is for that host, or else the first host that it is for.
  std::string certified_host(const std::string& preferred);

 private:
  class Identities;
  std::unique_ptr<Identities> identities_;
};

// Shakes hands with the server that holds the key with this fingerprint; names, dates and issuers are not looked at.
// The result is used like a plain socket. A broken connection reads as its end, so the protocol must frame its
// messages. Fault::unavailable if the handshake fails or is late, or the server has another key.
Fd connect_tls(Fd tcp, const std::string& fingerprint, Deadline deadline);

}  // namespace tercet::sandbox
