#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/steps.h"

namespace tercet::ep::cpu {

/// Adds arrays of `bytes` each, in order and in float32, and rounds once. `sum` may be one of them.
void add_arrays(Element element, std::span<const std::byte* const> terms, std::int64_t bytes, std::byte* sum);

}  // namespace tercet::ep::cpu
