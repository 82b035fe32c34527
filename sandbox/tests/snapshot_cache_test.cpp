#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <thread>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "remote/transfers.h"
#include "snapshot/disk.h"
#include "snapshot/snapshot.h"
#include "tests/s3_support.h"

namespace tercet::sandbox {
namespace {

std::string read_layer(const Layer& layer, std::uint64_t offset, std::uint64_t length) {
  std::string bytes(length, '?');
  layer.read(bytes, offset);
  return bytes;
}

std::string read_layer(const Layer& layer) { return read_layer(layer, 0, layer.size()); }

std::shared_ptr<Layer> sealed_in(LayerStore& store, const std::string& bytes) {
  auto layer = store.draft();
  layer->append(bytes);
  store.seal(layer);
  return layer;
}

class LayerCaches : public WithS3 {
 protected:
  static constexpr std::uint64_t kBound = 8 * kMiB;

  // As another member would.
  std::string uploaded(const std::string& bytes) {
    LayerStore other(elsewhere.path, bucket);
    const auto layer = sealed_in(other, bytes);
    other.upload({layer->name()});
    return layer->name();
  }

  // What an action takes from the bucket.
  BucketTotals cost_of(const std::function<void()>& action) const {
    const BucketTotals before = bucket->totals();
    action();
    const BucketTotals after = bucket->totals();
    return {after.requests - before.requests, after.bytes_sent - before.bytes_sent,
            after.bytes_received - before.bytes_received};
  }

  std::filesystem::path file_of(const std::string& name) const { return here.path / "layers" / name; }

  std::uint64_t bytes_here() const {
    std::uint64_t bytes = 0;
    for (const auto& file : std::filesystem::directory_iterator(here.path / "layers")) {
      struct stat status{};
      checked(stat(file.path().c_str(), &status), "examine a file");
      bytes += status.st_blocks * 512;
    }
    return bytes;
  }

  // Reads enough of another layer to evict whatever can be.
  void press(LayerStore& store) {
    read_layer(*store.open(uploaded(noise(2 * kBound))));
    store.trim();
  }

  ScratchFolder here{testing::TempDir()};
  ScratchFolder elsewhere{testing::TempDir()};
};

TEST_F(LayerCaches, AnObjectIsTheLayersFileWhateverItsSize) {
  LayerStore store(here.path, bucket);
  for (const std::uint64_t size : {0, 1, 65'535, 65'536, 130'984, 130'985, 131'073, 3'000'001}) {
    const std::string bytes = noise(size);
    const std::string name = uploaded(bytes);
    EXPECT_TRUE(bucket->get("layers/" + name) == read_file(elsewhere.path / "layers" / name));
    EXPECT_TRUE(read_layer(*store.open(name)) == bytes) << size;
    EXPECT_TRUE(read_file(file_of(name)) == read_file(elsewhere.path / "layers" / name));
  }
}

TEST_F(LayerCaches, ABlockIsFetchedOnceAndOnlyWhenItIsRead) {
  const std::string bytes = noise(20 * kMiB);
  const std::string name = uploaded(bytes);
  LayerStore store(here.path, bucket);
  const auto read = [&](std::size_t /*reader*/) {
    EXPECT_TRUE(read_layer(*store.open(name), 7 * kMiB, 4096) == bytes.substr(7 * kMiB, 4096));
  };
  const BucketTotals first = cost_of([&] { transfer_in_parallel(8, read); });
  EXPECT_EQ(first.requests, 2);
  EXPECT_LT(first.bytes_received, kMiB / 2);
  EXPECT_EQ(cost_of([&] { read(0); }).requests, 0);
  EXPECT_GT(store.totals().hits, 0);
  EXPECT_GT(store.totals().misses, 0);

  const auto layer = store.open(name);
  const BucketTotals in_order = cost_of([&] {
    for (std::uint64_t at = 0; at < bytes.size(); at += kBlockBytes) read_layer(*layer, at, kBlockBytes);
  });
  EXPECT_LT(in_order.requests, 16);
  EXPECT_LE(in_order.bytes_received, bytes.size());
}

TEST_F(LayerCaches, ManyReadersGetTheRightBytesFromASmallCache) {
  std::vector<std::pair<std::string, std::string>> layers;
  for (const std::uint64_t size : {17 * kMiB + 5, 9 * kMiB, 2 * kMiB - 1, kPageBytes}) {
    std::string bytes = noise(size);
    bytes.replace(size / 3, size / 8, size / 8, '\0');
    layers.emplace_back(uploaded(bytes), bytes);
  }
  for (std::size_t start = 0; start < 3; ++start) {
    LayerStore store(here.path, bucket, kBound);
    transfer_in_parallel(6, [&](std::size_t reader) {
      std::mt19937_64 own(start * 100 + reader);
      std::shared_ptr<Layer> kept;
      for (int step = 0; step < 40; ++step) {
        const auto& [name, bytes] = layers[own() % layers.size()];
        kept = store.open(name);
        const std::uint64_t offset = own() % bytes.size();
        const std::uint64_t length = std::min(own() % (step % 8 == 0 ? 3 * kMiB : 100'000), bytes.size() - offset);
        ASSERT_TRUE(read_layer(*kept, offset, length) == bytes.substr(offset, length));
        if (own() % 8 == 0) store.trim();
      }
    });
    store.trim();
    EXPECT_GT(store.totals().evictions, 0);
    EXPECT_LE(store.totals().bytes, kBound);
    EXPECT_LE(bytes_here(), store.totals().bytes + kBlockBytes);  // the file system's own tables grow a little later
  }
}

TEST_F(LayerCaches, OneReaderOfALargeLayerStaysWithinTheBound) {
  const std::string bytes = noise(4 * kBound);
  LayerStore store(here.path, bucket, kBound);
  const auto layer = store.open(uploaded(bytes));
  const BucketTotals cost = cost_of([&] {
    for (std::uint64_t at = 0; at < bytes.size(); at += kMiB / 4) {
      ASSERT_TRUE(read_layer(*layer, at, kMiB / 4) == bytes.substr(at, kMiB / 4));
      ASSERT_TRUE(read_layer(*layer, 0, 10) == bytes.substr(0, 10));  // which must therefore stay
      ASSERT_LE(bytes_here(), kBound + kBound / 16);
    }
  });
  EXPECT_LE(cost.bytes_received, bytes.size());
}

TEST_F(LayerCaches, TheLayerUsedLongestAgoGoesFirst) {
  const std::array names{uploaded(noise(3 * kMiB)), uploaded(noise(3 * kMiB)), uploaded(noise(3 * kMiB))};
  LayerStore store(here.path, bucket, kBound);
  for (const int i : {0, 1, 0, 2}) read_layer(*store.open(names.at(i)));
  store.trim();
  EXPECT_TRUE(exists(file_of(names[0])));
  EXPECT_FALSE(exists(file_of(names[1])));
  EXPECT_TRUE(exists(file_of(names[2])));
  EXPECT_EQ(store.totals().evictions, 1);
}

TEST_F(LayerCaches, WhatWasFetchedOutlivesARestartAndWhatIsDamagedIsFetchedAgain) {
  const std::string bytes = noise(2 * kMiB);
  const std::string name = uploaded(bytes);
  const auto read_afresh = [&] {
    EXPECT_TRUE(read_layer(*LayerStore(here.path, bucket).open(name), 0, kMiB) == bytes.substr(0, kMiB));
  };
  read_afresh();
  EXPECT_EQ(cost_of(read_afresh).requests, 0);
  for (int trial = 0; trial < 12; ++trial) {
    const std::uint64_t length = file_size(file_of(name));
    if (trial % 4 == 0)
      resize_file(file_of(name), below(length));
    else
      write_at(open_file(file_of(name), O_WRONLY).get(), "damage",
               trial % 4 == 1 ? length - 6 - below(900) : below(kMiB - 6));
    EXPECT_GT(cost_of(read_afresh).requests, 0);
  }
}

TEST_F(LayerCaches, DamageInTheBucketIsReportedAndNeverRead) {
  const std::string bytes = noise(kMiB);
  const std::string name = uploaded(bytes);
  const std::string intact = read_file(elsewhere.path / "layers" / name);
  LayerStore store(here.path, bucket);
  for (const std::string& object :
       {std::string(), intact.substr(1), intact.substr(0, kMiB), std::string(intact).replace(kMiB, 6, "damage")}) {
    bucket->put("layers/" + name, object);
    const ScratchFolder fresh(here.path);
    expect_fault(Fault::corrupt, name, [&] { read_layer(*LayerStore(fresh.path, bucket).open(name)); });
  }
  bucket->put("layers/" + name, std::string(intact).replace(kBlockBytes, 6, "damage"));
  const auto layer = store.open(name);
  EXPECT_EQ(read_layer(*layer, 0, 10), bytes.substr(0, 10));  // though it reads ahead into the damage
  expect_fault(Fault::corrupt, "fails its checksum in S3", [&] { read_layer(*layer, kBlockBytes, 1); });
  bucket->remove("layers/" + name);
  expect_fault(Fault::corrupt, "missing from S3", [&] { read_layer(*layer, kMiB / 2, 1); });
  expect_fault(Fault::corrupt, "missing from S3", [&] { store.upload({name}); });
  EXPECT_FALSE(bucket->has("layers/" + name));
  expect_fault(Fault::corrupt, "missing from S3", [&] { store.upload({std::string(64, '0')}); });
  expect_fault(Fault::corrupt, "not the name of a layer", [&] { store.open("../" + name); });
}

TEST_F(LayerCaches, AnUploadAsksTheBucketUnlessTheLayerIsNew) {
  LayerStore store(here.path, bucket);
  const auto layer = sealed_in(store, noise(kMiB));
  const auto upload = [&] { store.upload({layer->name()}); };
  EXPECT_EQ(cost_of(upload).requests, 1);
  EXPECT_EQ(cost_of(upload).bytes_sent, 0);
  bucket->remove("layers/" + layer->name());
  EXPECT_GT(cost_of(upload).bytes_sent, kMiB);
}

TEST_F(LayerCaches, WhatIsNotUploadedYetStaysWhole) {
  const std::string fresh = noise(3 * kMiB);
  const std::string dropped = noise(3 * kMiB);
  LayerStore store(here.path, bucket, kBound);
  const auto partial = store.open(uploaded(dropped));
  bucket->remove("layers/" + partial->name());
  const std::array layers{sealed_in(store, fresh), sealed_in(store, dropped)};
  press(store);
  store.upload({layers[0]->name(), layers[1]->name()});
  press(store);
  EXPECT_GT(cost_of([&] { EXPECT_TRUE(read_layer(*layers[0]) == fresh); }).requests, 0);
  EXPECT_TRUE(read_layer(*layers[1]) == dropped);
  EXPECT_TRUE(read_layer(*partial) == dropped);
}

// The first store stands for a killed server, whose VMM lives on.
TEST_F(LayerCaches, WhatIsMappedIsNeverEvicted) {
  const std::string bytes = noise(3 * kMiB);
  const std::string name = uploaded(bytes);
  void* memory = nullptr;
  {
    const auto layer = LayerStore(here.path, bucket).open(name);
    layer->verify(0, bytes.size());
    memory = mmap(nullptr, bytes.size(), PROT_READ, MAP_PRIVATE, layer->fd(), 0);
  }
  LayerStore store(here.path, bucket, kBound);
  press(store);
  EXPECT_TRUE(exists(file_of(name)));
  const auto as_a_disk = store.open(name);
  press(store);
  EXPECT_TRUE(std::string_view(static_cast<char*>(memory), bytes.size()) == bytes);
  munmap(memory, bytes.size());
  press(store);
  EXPECT_GT(cost_of([&] { read_layer(*as_a_disk); }).requests, 0);
}

// Its layer was uploaded, and the server was killed before it had removed the draft.
TEST_F(LayerCaches, ADisksDraftStaysWholeForTheNextServer) {
  const std::string bytes = noise(3 * kMiB);
  LayerStore store(here.path, bucket, kBound);
  Disk killed(here.path, bytes.size(), {});
  killed.write(bytes, 0);
  const StoredSnapshot first = store_snapshot({.disk = killed.freeze()}, store);
  store.upload(first.layers);
  press(store);

  Disk disk(here.path, bytes.size(), first.contents.disk);
  disk.rebase(store_snapshot({.disk = disk.freeze()}, store).contents.disk);
  store.upload(first.layers);
  press(store);
  std::string now(bytes.size(), '?');
  disk.read(now, 0);
  EXPECT_TRUE(now == bytes);
}

TEST_F(LayerCaches, ARestoreFetchesOnlyLiveMemory) {
  const std::string bytes = noise(16 * kMiB);
  LayerStore other(elsewhere.path, bucket);
  const auto layer = sealed_in(other, bytes);
  Snapshot snapshot;
  for (std::uint64_t page = 0; page < 1024; page += 2)
    snapshot.memory.assign({{page * kPageBytes, kPageBytes}, layer, 6 * kMiB + page * kPageBytes});
  const StoredSnapshot stored = store_snapshot(snapshot, other);
  other.upload(stored.layers);

  LayerStore store(here.path, bucket, kBound);
  const Snapshot opened = open_snapshot(stored.id, stored.manifest, store).contents;
  const BucketTotals cost = cost_of([&] { verify_extents(opened.memory.extents()); });
  EXPECT_EQ(cost.requests, 1);
  EXPECT_EQ(cost.bytes_received, 4 * kMiB);
  press(store);
  EXPECT_TRUE(read_file(file_of(layer->name())).substr(6 * kMiB, 4 * kMiB) == bytes.substr(6 * kMiB, 4 * kMiB));
}

TEST_F(LayerCaches, NeitherCompactionNorReuseFetchesAnImage) {
  const std::string name = uploaded(noise(8 * kMiB));
  LayerStore store(here.path, bucket);
  const BucketTotals cost = cost_of([&] {
    ExtentMap disk;
    disk.assign({{0, 8 * kMiB}, store.open_whole(name), 0});
    for (std::uint64_t step = 0; step < 40; ++step) {
      const auto draft = store.draft();
      for (std::uint64_t i = 0; i < 250; ++i)
        disk.assign({{8 * kMiB + (step * 250 + i) * 64, 8}, draft, draft->append(noise(8))});
      disk = store_snapshot({.disk = disk}, store).contents.disk;
    }
    EXPECT_LE(disk.layers().size(), 32);
    EXPECT_LE(disk.size(), 8192);
  });
  EXPECT_LT(cost.bytes_received, kMiB / 4);
}

TEST_F(LayerCaches, AReadWaitsWhileS3IsAwayUntilItIsStopped) {
  const std::string bytes = noise(4 * kMiB);
  const std::string name = uploaded(bytes);
  read_layer(*LayerStore(here.path, bucket).open(name), 0, 1);
  for (const bool frozen : {false, true}) {
    const DeadS3 dead(frozen);
    ExtentMap base;
    base.assign({{0, bytes.size()}, LayerStore(here.path, dead.bucket).open(name), 0});
    const Disk disk(here.path, bytes.size(), base);
    std::string page(kPageBytes, '?');
    disk.read(page, kBlockBytes);
    EXPECT_TRUE(page == bytes.substr(kBlockBytes, kPageBytes));

    const std::jthread guest([&](const std::stop_token& stop) {
      expect_fault(Fault::unavailable, "S3 at", [&] { disk.read(page, kMiB, stop); });
      EXPECT_TRUE(stop.stop_requested());
    });
    if (frozen) {
      wait_for(dead.port.get(), POLLIN, kNoDeadline);
      continue;
    }
    while (!disk.is_reading()) std::this_thread::yield();
    expect_fault(Fault::unavailable, "the guest's disk is waiting", [&] { disk.finish_reads(); });
  }
}

}  // namespace
}  // namespace tercet::sandbox
