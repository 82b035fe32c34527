#pragma once

#include <cstddef>
#include <memory>
#include <span>

// Memory that processes share by passing file descriptors. It lives until its last descriptor and mapping are gone, so
// a rank that dies takes nothing from under the others.

namespace tercet::ep {

using Mapping = std::shared_ptr<std::byte>;

namespace cpu {

/// What sizes must be a multiple of.
std::size_t granularity();
/// Returns a descriptor, which the caller closes.
int allocate_shareable(std::size_t bytes);
/// Maps allocations of `bytes` each, end to end.
Mapping map_shareable(std::size_t bytes, std::span<const int> descriptors);

}  // namespace cpu

/// The same for the current GPU, which need not be the one that a mapped allocation is on.
namespace cuda {

std::size_t granularity();
int allocate_shareable(std::size_t bytes);
Mapping map_shareable(std::size_t bytes, std::span<const int> descriptors);

}  // namespace cuda
}  // namespace tercet::ep
