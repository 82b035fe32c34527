#include "common/sha256.h"

#include <openssl/evp.h>

#include "common/error.h"
#include "common/fd.h"

namespace tercet {
namespace {

void require_digest_step(int status) {
  if (status != 1) throw Error(Fault::internal, "OpenSSL cannot compute SHA-256");
}

unsigned char* bytes_of(std::string& sum) { return reinterpret_cast<unsigned char*>(sum.data()); }

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  require_digest_step(context_ ? EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) : 0);
}

void Sha256::add(std::string_view bytes) {
  require_digest_step(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
}

std::string Sha256::finish() {
  std::string sum(kDigestBytes, '\0');
  require_digest_step(EVP_DigestFinal_ex(context_.get(), bytes_of(sum), nullptr));
  return to_hex(sum);
}

std::string sha256(std::string_view bytes) {
  std::string sum(kDigestBytes, '\0');
  require_digest_step(EVP_Digest(bytes.data(), bytes.size(), bytes_of(sum), nullptr, EVP_sha256(), nullptr));
  return sum;
}

std::string sha256_hex(std::string_view bytes) { return to_hex(sha256(bytes)); }

}  // namespace tercet
