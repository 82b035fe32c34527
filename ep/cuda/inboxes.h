#pragma once

#include "cuda/cuda.h"

// An exchange for a few tokens, with no plan and only two barriers. Each rank has an inbox with a place for every token
// of every rank, so a sender needs to know nothing of the others. A fixed table says where a pair goes.
//
//   PostTokens | OpenInbox, the experts, AnswerTokens | GatherRows over the answers
//
// The geometry's experts are *seats*: each rank's own experts and then its kept copies. Rows are bfloat16.

namespace tercet::ep::cuda {

/// A token uses one of an expert's routes, by a hash of its rank and position.
inline constexpr int kRouteBits = 5;

struct Inboxes {
  Member member;
  int capacity;  ///< tokens
  std::int64_t row_bytes;
  // Indexed by the rank that wrote them, then by token, then by k.
  Peers<int> token_counts;
  Peers<int> segments;  ///< negative for a pair that is not this rank's
  Peers<float> weights;
  Peers<std::byte> rows;
  Peers<std::byte> answers;
  // No peer touches these.
  int* ordinals;  ///< [ranks, capacity, top_k]: of each pair within its segment, or -1
  int* tallies;   ///< [seats of a rank + 1]
  int* segment_ends;
};

struct PostTokens : Inboxes {
  int tokens;
  int experts;
  const int* ids;
  const float* given_weights;
  const std::byte* hidden;
  const int* routes;   ///< [experts, 2^kRouteBits]: a seat
  std::int64_t* seen;  ///< [experts + 1]: each expert's pairs, and the calls; it adds to them
  int* destinations;   ///< [tokens, top_k], for GatherRows
};

/// Sorts the pairs into segments. The order within one varies, which changes no row's result. Padding is not written.
struct OpenInbox : Inboxes {
  std::byte* rows_out;
  float* weights_out;
  Report* report;
};

/// Adds up each token's rows, as FoldRows does, and writes the sum to the token's rank.
struct AnswerTokens : Inboxes {
  const std::byte* results;
};

void run(const PostTokens& step, Launch launch);
void run(const OpenInbox& step, Launch launch);
void run(const AnswerTokens& step, Launch launch);

}  // namespace tercet::ep::cuda
