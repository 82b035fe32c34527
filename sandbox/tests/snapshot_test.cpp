#include "snapshot/snapshot.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <random>

#include "common/error.h"
#include "common/scratch_folder.h"
#include "common/sha256.h"
#include "common/tests/expect_fault.h"
#include "snapshot/compaction.h"
#include "snapshot/disk.h"

namespace tercet::sandbox {
namespace {

std::string contents_of(const ExtentMap& map, std::size_t size) {
  std::string bytes(size, '?');
  map.read(bytes, 0);
  return bytes;
}

class Snapshots : public testing::Test {
 protected:
  std::size_t below(std::size_t limit) { return random() % limit; }

  std::string noise(std::size_t size) {
    std::string bytes(size, '\0');
    std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
    return bytes;
  }

  // Writes to the map, through a draft, and to a plain copy of what it should read as.
  void scribble(ExtentMap& map, std::string& model, int writes, std::size_t longest) {
    const auto draft = store.draft();
    while (writes-- > 0) {
      const std::string bytes = noise(1 + below(longest));
      const std::size_t start = below(model.size() - bytes.size());
      map.assign({{start, bytes.size()}, draft, draft->append(bytes)});
      model.replace(start, bytes.size(), bytes);
    }
  }

  std::string stored_layer(const std::string& bytes) {
    const auto layer = store.draft();
    layer->append(bytes);
    store.seal(layer);
    return layer->name();
  }

  void flip_byte(const std::string& layer, std::uint64_t offset) const {
    const Fd file = open_file(folder.path / "layers" / layer, O_RDWR);
    std::string byte(1, '\0');
    read_at(file.get(), byte, offset);
    byte[0] ^= 1;
    write_at(file.get(), byte, offset);
  }

  ScratchFolder folder{testing::TempDir()};
  LayerStore store{folder.path};
  std::mt19937_64 random{7};  // NOLINT(bugprone-random-generator-seed): so that a failure repeats
};

TEST_F(Snapshots, CoalescingCoversEverythingAndClosesTheNarrowestGaps) {
  EXPECT_EQ(coalesce({{10, 5}, {0, 2}, {12, 1}, {2, 3}}), (std::vector<Range>{{0, 5}, {10, 5}}));
  EXPECT_EQ(coalesce({{0, 1}, {3, 1}, {100, 1}, {102, 1}, {150, 1}}, 3),
            (std::vector<Range>{{0, 4}, {100, 3}, {150, 1}}));
  EXPECT_EQ(coalesce({{0, 1}, {3, 1}, {100, 1}}, 1), (std::vector<Range>{{0, 101}}));
}

TEST_F(Snapshots, ExtentsThatContinueEachOtherAreOne) {
  const auto layer = store.draft();
  ExtentMap map;
  map.assign({{0, 10}, layer, 100});
  map.assign({{20, 10}, layer, 120});
  EXPECT_EQ(map.size(), 2);
  map.assign({{10, 10}, layer, 110});
  EXPECT_EQ(map.extents(), (std::vector<Extent>{{{0, 30}, layer, 100}}));
}

TEST_F(Snapshots, TheExtentsThatAnotherMapLacksAreEnoughToCatchUp) {
  std::string model(50'000, '\0');
  ExtentMap ahead;
  ExtentMap behind;
  for (int step = 0; step < 100; ++step) {
    scribble(ahead, model, 3, 2000);
    const std::vector<Extent> lacking = ahead.extents_not_in(behind);
    ASSERT_LE(lacking.size(), 5);  // three writes, of which two may split another
    for (const Extent& extent : lacking) behind.assign(extent);
    ASSERT_EQ(behind.extents(), ahead.extents());
  }
}

TEST_F(Snapshots, ALongChainStaysWithinItsLimitsAndReadsTheSame) {
  constexpr ChainLimits kLimits{.layers = 6, .extents = 64, .waste = 20'000};
  std::string model(400'000, '\0');
  ExtentMap map;
  for (int step = 0; step < 200; ++step) {
    scribble(map, model, 1 + static_cast<int>(below(step % 20 == 0 ? 100 : 6)), 3000);
    rewrite(map, plan_compaction(map, kLimits), store.draft());
    ASSERT_LE(map.size(), kLimits.extents);
    ASSERT_LE(map.layers().size(), kLimits.layers);
    ASSERT_TRUE(contents_of(map, model.size()) == model) << "at step " << step;
  }
}

TEST_F(Snapshots, CompactionLeavesALargeLiveLayerAlone) {
  const auto base = store.draft();
  std::string model = noise(1'000'000);
  ExtentMap map;
  map.assign({{0, model.size()}, base, base->append(model)});
  std::uint64_t rewritten = 0;
  for (int step = 0; step < 100; ++step) {
    scribble(map, model, 1, 200);
    const auto draft = store.draft();
    rewrite(map, plan_compaction(map, {.layers = 8, .extents = 1000, .waste = 1000}), draft);
    rewritten += draft->size();
  }
  EXPECT_TRUE(map.layers().contains(base));
  EXPECT_GT(rewritten, 0);
  EXPECT_LT(rewritten, model.size() / 10);
}

TEST_F(Snapshots, AStoredSnapshotOpensWholeInAnotherStore) {
  Snapshot snapshot{.kind = {"board", "1", "tcg", "cpu", "user"}, .shape = {2, 256, 64}, .disk_bytes = 300'000};
  std::string memory(200'000, '\0');
  std::string disk(300'000, '\0');
  for (int layer = 0; layer < 30; ++layer) {
    scribble(snapshot.memory, memory, 20, 5000);
    scribble(snapshot.disk, disk, 20, 5000);
  }
  const StoredSnapshot stored = store_snapshot(snapshot, store);

  LayerStore restarted(folder.path);
  const Snapshot opened = open_snapshot(stored.id, stored.manifest, restarted).contents;
  EXPECT_TRUE(contents_of(opened.memory, memory.size()) == memory);
  EXPECT_TRUE(contents_of(opened.disk, disk.size()) == disk);
  EXPECT_EQ(opened.shape, snapshot.shape);
  EXPECT_EQ(opened.kind.requirements(), snapshot.kind.requirements());
  EXPECT_EQ(stored.manifest.find(folder.path), std::string::npos);
}

// Stored layers must open in every later release, so their bytes are pinned here.
TEST_F(Snapshots, TheLayerFormatIsVersionOne) {
  using namespace std::string_literals;
  const std::string trailer = sha256("hello") +
                              "\5\0\0\0\0\0\0\0"
                              "\0\0\1\0"
                              "\1\0\0\0"
                              "TERCETLY"s;
  const std::string name = stored_layer("hello");
  EXPECT_EQ(name, sha256_hex(trailer));
  EXPECT_EQ(read_file(folder.path / "layers" / name), "hello" + trailer);
}

TEST_F(Snapshots, SealingAheadGivesTheSameLayer) {
  const std::string piece = noise(700'001);
  const auto ahead = store.draft();
  std::string whole;
  for (int i = 0; i < 10; ++i) {
    whole += std::to_string(i) + piece;
    ahead->append(std::to_string(i) + piece);
    ahead->seal_ahead();
  }
  store.seal(ahead);
  EXPECT_NO_THROW(LayerStore(folder.path).open(ahead->name())->verify(0, whole.size()));
  EXPECT_EQ(ahead->name(), stored_layer(whole));
}

TEST_F(Snapshots, AnyFlippedBitOfALayerIsReported) {
  const std::string bytes = noise(150'000);
  const std::string name = stored_layer(bytes);
  const std::uint64_t file_bytes = std::filesystem::file_size(folder.path / "layers" / name);
  std::vector<std::uint64_t> offsets{0, 65'535, 65'536, bytes.size() - 1};
  for (std::uint64_t offset = bytes.size(); offset < file_bytes; ++offset) offsets.push_back(offset);
  for (const std::uint64_t offset : offsets) {
    flip_byte(name, offset);
    expect_fault(Fault::corrupt, name, [&] { LayerStore(folder.path).open(name)->verify(0, bytes.size()); });
    flip_byte(name, offset);
  }
}

TEST_F(Snapshots, ADamagedManifestOrANewerOneIsRefused) {
  const StoredSnapshot stored = store_snapshot({}, store);
  expect_fault(Fault::corrupt, "checksum", [&] { open_snapshot(stored.id, stored.manifest + " ", store); });
  const std::string newer = R"({"version":2})";
  expect_fault(Fault::corrupt, "version 2", [&] { open_snapshot(sha256_hex(newer), newer, store); });
}

TEST_F(Snapshots, EqualLayersShareAFileAndADamagedOneIsReplaced) {
  const std::string name = stored_layer("same");
  flip_byte(name, 0);
  EXPECT_EQ(stored_layer("same"), name);
  EXPECT_EQ(store.totals().layers, 1);
  EXPECT_NO_THROW(LayerStore(folder.path).open(name)->verify(0, 4));
}

TEST_F(Snapshots, CollectionSparesWhatIsNamedOrInUse) {
  const std::string named = stored_layer("named");
  const std::string unused = stored_layer("unused");
  auto held = store.open(stored_layer("held"));
  const auto referenced = [&] { return std::set{named}; };
  EXPECT_TRUE(store.collect(referenced));
  EXPECT_EQ(store.totals().layers, 2);
  expect_fault(Fault::corrupt, "missing", [&] { store.open(unused); });
  held.reset();
  EXPECT_FALSE(store.collect(referenced));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path / "layers"), {}), 1);
  EXPECT_EQ(store.open(named)->size(), 5);
}

TEST_F(Snapshots, AFrozenDiskKeepsItsContentsWhileWritesGoOn) {
  std::string model(100'000, '\0');
  Disk disk(folder.path, model.size(), {});
  std::vector<std::pair<StoredSnapshot, std::string>> history;
  const auto write_some = [&] {
    for (int i = 0; i < 20; ++i) {
      const std::string bytes = noise(1 + below(9000));
      const std::size_t start = below(model.size() - bytes.size());
      disk.write(bytes, start);
      model.replace(start, bytes.size(), bytes);
    }
  };
  for (int step = 0; step < 30; ++step) {
    write_some();
    const ExtentMap frozen = disk.freeze();
    const std::string then = model;  // NOLINT(performance-unnecessary-copy-initialization): write_some changes it
    write_some();
    if (step % 3 == 0) continue;  // as when the host's disk is full
    history.emplace_back(store_snapshot({.disk = frozen}, store), then);
    disk.rebase(history.back().first.contents.disk);
    std::string now(model.size(), '?');
    disk.read(now, 0);
    ASSERT_TRUE(now == model) << "at step " << step;
  }
  for (const auto& [stored, then] : history) EXPECT_TRUE(contents_of(stored.contents.disk, then.size()) == then);
}

// The child dies after sealing its first writes, and before committing them.
TEST_F(Snapshots, ADiskOutlivesAKilledServer) {
  const pid_t child = fork();
  if (child == 0) {
    Disk disk(folder.path, 16, {});
    disk.write("aaaaaaaa", 0);
    const StoredSnapshot uncommitted = store_snapshot({.disk = disk.freeze()}, store);
    disk.write("bbbb", 6);
    disk.write("c", 7);
    static_cast<void>(raise(SIGKILL));
  }
  waitpid(child, nullptr, 0);
  LayerStore restarted(folder.path);
  Disk disk(folder.path, 16, {});
  disk.write("d", 0);
  const StoredSnapshot stored = store_snapshot({.disk = disk.freeze()}, restarted);
  LayerStore reader(folder.path);
  EXPECT_EQ(contents_of(open_snapshot(stored.id, stored.manifest, reader).contents.disk, 10), "daaaaabcbb");
}

}  // namespace
}  // namespace tercet::sandbox
