// The logic that decides on a GPU where blocks read and write.

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "slot_table.h"
#include "splitting.h"

namespace tercet::kda::tests {
namespace {

TEST(SplitRule, PiecesCoverEachSequenceAndFitTheirRoom) {
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  const auto below = [&](unsigned limit) { return static_cast<int>(random() % limit); };
  int splits = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const SplitRule rule{below(140), trial % 2 == 0, trial % 3 == 0};
    std::vector<int> lengths(1 + below(6));
    for (int& chunks : lengths) {
      chunks = below(1U << static_cast<unsigned>(below(27)));
    }
    const std::int64_t total = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
    std::int64_t pieces = 0;
    for (const int chunks : lengths) {
      const Split split = rule.split(chunks, total);
      ASSERT_GE(split.pieces * split.piece_chunks, chunks);
      if (split.pieces > 1) {
        ASSERT_LT((split.pieces - 1) * split.piece_chunks, chunks);
        ASSERT_EQ(split.piece_chunks % SplitRule::kPieceAlignment, 0);
        pieces += split.pieces;
        ++splits;
      }
      if (rule.batch_invariant) {
        ASSERT_EQ(split.piece_chunks, rule.split(chunks, chunks).piece_chunks);
      }
    }
    ASSERT_LE(pieces, rule.most_pieces(static_cast<std::int64_t>(lengths.size()), total));
  }
  EXPECT_GT(splits, 1000);
}

TEST(SplitRule, OneSequenceFillsTheLanesOnlyIfThatPays) {
  EXPECT_EQ((SplitRule{11, false}.split(8192, 8192).pieces), 11);
  EXPECT_EQ((SplitRule{5, false, true}.split(8192, 8192).pieces), 4);
  EXPECT_EQ((SplitRule{2, false}.split(8192, 8192).pieces), 1);
  EXPECT_EQ((SplitRule{11, false}.split(100, 100).pieces), 1);
  EXPECT_EQ((SplitRule{11, false}.split(8192, 81920).pieces), 1);
}

TEST(SlotTable, NoIndexLeadsOutsideThePool) {
  constexpr std::int64_t kFar = std::int64_t{1} << 32U;
  const std::array<std::int64_t, 8> own{0, 2, 3, -1, kFar, 1, 1, 1};
  const std::array<std::int32_t, 4> accepted{2, 1, 1, 3};
  Inputs inputs;
  inputs.initial_state.shape[0] = 3;
  inputs.slots.own = TensorView::contiguous(own.data(), DType::int64, {4, 2});
  inputs.slots.accepted_tokens = TensorView::contiguous(accepted.data(), DType::int32, {4});
  const SlotTable table = SlotTable::of(inputs);

  EXPECT_EQ(table.initial_slot(0), 2);
  EXPECT_EQ(table.slot_after(0, 0), 0);
  EXPECT_EQ(table.slot_after(0, 2), kNoSlot);
  EXPECT_EQ(table.final_slot(0, false), kNoSlot);
  EXPECT_EQ(table.save(0, 0).slot, kNoSlot);
  for (const int sequence : {1, 2, 3}) {
    EXPECT_TRUE(table.is_padding(sequence)) << sequence;
  }
}

}  // namespace
}  // namespace tercet::kda::tests
