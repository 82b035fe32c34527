#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace tercet::sandbox::envd {

// Fills some of a buffer, and returns how much: 0 at the end.
using ByteSource = std::function<std::size_t(std::span<char> into)>;

}  // namespace tercet::sandbox::envd
