#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace tercet::kda::cpu {

enum class Pass : std::uint8_t { chunk_forward, chunk_backward, recurrent_forward };

/// How a call is split among threads, and where its parts lie in the workspace. It depends on no tensor's data.
struct Plan {
  Pass pass = Pass::chunk_forward;
  Problem problem;
  SlotTable slots;
  Team team;
  Index tasks = 0;
  /// With fewer tasks than threads, chunk_forward cuts each into slices of V.
  Index slices = 1;
  Index slice_columns = 0;

  Sequence* sequences = nullptr;  ///< [N]
  std::byte* scratch = nullptr;   ///< [worker, scratch_bytes]
  Index scratch_bytes = 0;
  Matrix a_log_shares;  ///< [task, K]
  Matrix dt_bias_shares;
  Matrix q_shares;  ///< [B * T * HV, K], if value heads are grouped
  Matrix k_shares;
  std::size_t workspace_bytes = 0;

  template <typename Scratch>
  [[nodiscard]] Scratch scratch_of(int worker) const {
    Arena arena(scratch + (worker * scratch_bytes));
    return Scratch::carve(arena, problem);
  }
};

/// Checks the inputs' shapes and types. The plan's pointers are null until it is bound.
Plan make_plan(Pass pass, const Inputs& inputs, const Options& options, int threads);

/// Checks the workspace and the values of cu_seqlens and the slots, and lists the sequences.
void bind_plan(Plan& plan, const Inputs& inputs, Workspace workspace, Index state_interval = kChunkTokens);

}  // namespace tercet::kda::cpu
