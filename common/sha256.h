#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace tercet {

inline constexpr std::size_t kDigestBytes = 32;

std::string sha256(std::string_view bytes);

class Sha256 {
 public:
  Sha256();
  void add(std::string_view bytes);
  std::string finish();  // in hexadecimal

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

std::string sha256_hex(std::string_view bytes);

}  // namespace tercet
