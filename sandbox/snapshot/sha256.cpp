#include "snapshot/sha256.h"

#include <openssl/evp.h>

#include "os/error.h"

namespace tercet::sandbox {

std::string sha256(std::string_view bytes) {
  std::string digest(kDigestBytes, '\0');
  auto* into = reinterpret_cast<unsigned char*>(digest.data());
  if (EVP_Digest(bytes.data(), bytes.size(), into, nullptr, EVP_sha256(), nullptr) != 1)
    throw Error(Fault::internal, "OpenSSL cannot compute SHA-256");
  return digest;
}

}  // namespace tercet::sandbox
