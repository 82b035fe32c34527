#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tercet::sandbox {

inline constexpr std::size_t kDigestBytes = 32;

std::string sha256(std::string_view bytes);

}  // namespace tercet::sandbox
