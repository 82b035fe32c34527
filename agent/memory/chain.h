#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "memory/store.h"

// The hashes of format 1. Stored logs depend on every byte of this.
namespace tercet::agent {

// What comes before a run's first record. It ties the chain to the run's id.
std::string chain_start(std::string_view run);
std::string chain_next(std::string_view previous, std::int64_t position, std::int64_t time, const Entry& entry);
// The first 63 bits of the SHA-256.
std::int64_t short_hash(std::string_view bytes);

}  // namespace tercet::agent
