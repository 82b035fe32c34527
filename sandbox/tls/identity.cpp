#include "tls/identity.h"

#include <arpa/inet.h>
#include <openssl/pem.h>

#include <algorithm>
#include <array>
#include <vector>

#include "common/encoding.h"
#include "common/sha256.h"

namespace tercet::sandbox {
namespace {

[[noreturn]] void refuse_pem(const PemFile& file, const std::string& cause) {
  ERR_clear_error();
  throw Error(Fault::invalid, "cannot use " + file.name + " for TLS: " + cause);
}

// PEM is ASCII, so dropping all else undoes byte order marks and UTF-16. OpenSSL also stumbles over indented and blank
// lines, and over two files that were joined without a newline.
std::string tidy_pem(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return letter == 0 || letter > 127; });
  std::ranges::replace(text, '\r', '\n');
  for (auto at = text.find("-----BEGIN"); at != std::string::npos; at = text.find("-----BEGIN", at + 2))
    text.insert(at, "\n");
  std::string tidy;
  for (const std::string_view line : split_text(text, '\n')) {
    if (!trim_space(line).empty()) tidy.append(trim_space(line)).append("\n");
  }
  return tidy;
}

OpenSsl<BIO> pem_reader(const std::string& text) {
  return own_openssl(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

int give_no_passphrase(char* /*into*/, int /*room*/, int /*writing*/, void* /*context*/) { return -1; }

std::vector<OpenSsl<X509>> read_certificates(const PemFile& file) {
  const std::string text = tidy_pem(file.text);
  const OpenSsl<BIO> reader = pem_reader(text);
  std::vector<OpenSsl<X509>> chain;
  ERR_clear_error();
  while (X509* certificate = PEM_read_bio_X509_AUX(reader.get(), nullptr, give_no_passphrase, nullptr))
    chain.emplace_back(certificate);
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE)
    refuse_pem(file, "certificate " + std::to_string(chain.size() + 1) + " is damaged (" + take_openssl_reason() + ")");
  if (chain.empty() && text.find("PRIVATE KEY-----") != std::string::npos)
    refuse_pem(file, "it holds a key and no certificate. Are --tls-cert and --tls-key swapped?");
  if (chain.empty())
    refuse_pem(file, "it has no line -----BEGIN CERTIFICATE-----. `openssl x509` or `openssl pkcs12` converts to PEM");
  ERR_clear_error();
  return chain;
}

OpenSsl<EVP_PKEY> read_private_key(const PemFile& file) {
  const std::string text = tidy_pem(file.text);
  if (text.find("PRIVATE KEY-----") == std::string::npos)
    refuse_pem(file, "it has no line -----BEGIN PRIVATE KEY-----. `openssl pkey` or `openssl pkcs12` converts to PEM");
  if (text.find("BEGIN ENCRYPTED") != std::string::npos || text.find("4,ENCRYPTED") != std::string::npos)
    refuse_pem(file, "the key has a passphrase. `openssl pkey -in OLD -out NEW` removes it");
  OpenSsl<EVP_PKEY> key(PEM_read_bio_PrivateKey(pem_reader(text).get(), nullptr, give_no_passphrase, nullptr));
  if (!key) refuse_pem(file, "the key is damaged, or of a kind that OpenSSL does not read");
  return key;
}

int choose_http_1(SSL* /*session*/, const unsigned char** chosen, unsigned char* length, const unsigned char* offered,
                  unsigned offered_length, void* /*context*/) {
  constexpr std::string_view kEntry = "\x08http/1.1";
  const std::size_t at = std::string_view(reinterpret_cast<const char*>(offered), offered_length).find(kEntry);
  if (at == std::string_view::npos) return SSL_TLSEXT_ERR_NOACK;
  *chosen = offered + at + 1;
  *length = kEntry.size() - 1;
  return SSL_TLSEXT_ERR_OK;
}

// As in a URL. Empty for a wildcard, and for what is no host.
std::string host_of_subject(const GENERAL_NAME* subject) {
  int kind = 0;
  const auto* value = static_cast<const ASN1_STRING*>(GENERAL_NAME_get0_value(subject, &kind));
  if (kind != GEN_DNS && kind != GEN_IPADD) return "";
  const std::string bytes(reinterpret_cast<const char*>(ASN1_STRING_get0_data(value)), ASN1_STRING_length(value));
  if (kind == GEN_DNS) {
    const std::string name = lower_case(bytes);
    return name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-_") == std::string::npos ? name : "";
  }
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (bytes.size() == 4) return inet_ntop(AF_INET, bytes.data(), text.data(), text.size());
  if (bytes.size() == 16) return '[' + std::string(inet_ntop(AF_INET6, bytes.data(), text.data(), text.size())) + ']';
  return "";
}

}  // namespace

std::string key_fingerprint(const X509* certificate) {
  const X509_PUBKEY* key = X509_get_X509_PUBKEY(certificate);
  std::string encoded(std::max(i2d_X509_PUBKEY(key, nullptr), 0), '\0');
  auto* end = reinterpret_cast<unsigned char*>(encoded.data());
  if (encoded.empty() || i2d_X509_PUBKEY(key, &end) <= 0) return "";
  return sha256_hex(encoded);
}

TlsIdentity::TlsIdentity(const PemFile& certificates, const PemFile& key) {
  const std::vector<OpenSsl<X509>> chain = read_certificates(certificates);
  const OpenSsl<EVP_PKEY> secret = read_private_key(key);
  const auto own = std::ranges::find_if(
      chain, [&](const OpenSsl<X509>& one) { return X509_check_private_key(one.get(), secret.get()) == 1; });
  if (own == chain.end()) refuse_pem(key, "it is not the key of any certificate in " + certificates.name);
  ERR_clear_error();

  bool taken = SSL_CTX_use_cert_and_key(context(), own->get(), secret.get(), nullptr, 1) == 1;
  for (const OpenSsl<X509>& other : chain) {
    if (other != *own) taken = taken && SSL_CTX_add1_chain_cert(context(), other.get()) == 1;
  }
  if (!taken) refuse_pem(certificates, take_openssl_reason());
  SSL_CTX_set_alpn_select_cb(context(), choose_http_1, nullptr);
  SSL_CTX_set_session_cache_mode(context(), SSL_SESS_CACHE_OFF);
  // TLS 1.3 sends tickets unasked. A Python client stalls if one thread reads a ticket while another writes.
  SSL_CTX_set_num_tickets(context(), 0);
  fingerprint_ = key_fingerprint(own->get());
}

bool TlsIdentity::is_current() const {
  return X509_cmp_timeframe(nullptr, X509_get0_notBefore(certificate()), X509_get0_notAfter(certificate())) == 0;
}

std::string TlsIdentity::certified_host(const std::string& preferred) const {
  const std::string bare = preferred.starts_with('[') ? preferred.substr(1, preferred.size() - 2) : preferred;
  if (X509_check_ip_asc(certificate(), bare.c_str(), 0) == 1 ||
      X509_check_host(certificate(), bare.data(), bare.size(), 0, nullptr) == 1)
    return preferred;
  const OpenSsl<GENERAL_NAMES> subjects(
      static_cast<GENERAL_NAMES*>(X509_get_ext_d2i(certificate(), NID_subject_alt_name, nullptr, nullptr)));
  for (int index = 0; index < sk_GENERAL_NAME_num(subjects.get()); ++index) {
    if (std::string host = host_of_subject(sk_GENERAL_NAME_value(subjects.get(), index)); !host.empty()) return host;
  }
  return preferred;
}

}  // namespace tercet::sandbox
