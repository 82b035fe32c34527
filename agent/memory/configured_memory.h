#pragma once

#include <memory>

#include "loop/config.h"
#include "memory/long_term_memory.h"

namespace tercet::agent {

// Long-term memory with the configuration's embedder, which a URL outside the boundary cannot be. Once that embedder
// has been used, the store keeps how to reach it.
std::unique_ptr<LongTermMemory> open_memory(Store& store, const EmbedderConfig& embedder,
                                            const BoundaryConfig& boundary, LongTermMemory::Notice notice = {});

struct EmbedderSettings {
  EmbedderConfig embedder;
  BoundaryConfig boundary;
};

// What open_memory last kept, for a command that is given only the state folder.
std::optional<EmbedderSettings> kept_embedder_settings(const Store& store);

}  // namespace tercet::agent
