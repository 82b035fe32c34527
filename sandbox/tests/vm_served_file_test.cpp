#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <future>
#include <random>

#include "common/scratch_folder.h"
#include "vm/firecracker/memory_files.h"

namespace tercet::sandbox {
namespace {

// The kernel's FUSE is real, and this process plays the VMM.
class ServedFiles : public testing::Test {
 protected:
  static constexpr std::uint64_t kBytes = 96 * kPageBytes;

  void SetUp() override {
    if (geteuid() != 0 || access("/dev/fuse", R_OK | W_OK) != 0) GTEST_SKIP() << "mounting needs root and /dev/fuse";
  }
  static Fd open_served(const ServedFile& file, int flags) {
    return open_file("/proc/self/fd/" + std::to_string(file.mount().get()), flags);
  }
  static ServedFile::Connection keep(const ServedFile& file) {
    return {Fd(dup(file.connection().device.get())), Fd(dup(file.connection().journal.get()))};
  }
  static std::string bytes_of(const ExtentMap& map) {
    std::string bytes(kBytes, '\0');
    map.read(bytes, 0);
    return bytes;
  }

  ScratchFolder folder{testing::TempDir()};
  LayerStore store{folder.path};
};

TEST_F(ServedFiles, TheNextServerFinishesTheRequestThatWasInHand) {
  const auto refuse = [](std::string_view, std::uint64_t) { throw Error(Fault::no_space, "full"); };
  auto first = std::make_unique<ServedFile>(ServedFile::Contents{.size = kBytes, .write = refuse, .patient = true});
  std::optional<ServedFile> second;
  Fd file = open_served(*first, O_WRONLY);
  auto written = std::async(std::launch::async, [&] { return pwrite(file.get(), "bytes", 5, 7); });
  while (!first->obstacle()) std::this_thread::yield();
  ServedFile::Connection kept = keep(*first);
  first.reset();

  std::promise<std::string> got;
  const auto take = [&](std::string_view bytes, std::uint64_t at) {
    got.set_value(std::string(bytes) + std::to_string(at));
  };
  second.emplace(ServedFile::Contents{.size = kBytes, .write = take}, std::move(kept));
  EXPECT_EQ(written.get(), 5);
  EXPECT_EQ(got.get_future().get(), "bytes7");
  EXPECT_EQ(pwrite(file.get(), "beyond", 6, kBytes - 5), -1);
}

TEST_F(ServedFiles, MachinesOfOneSnapshotShareAFileThatNoneCanWrite) {
  Snapshot snapshot{.shape = {.memory_mib = 1}};
  const std::shared_ptr<Layer> layer = store.draft();
  snapshot.memory.assign({{2 * kPageBytes, kPageBytes}, layer, layer->append(std::string(kPageBytes, 'm'))});
  store.seal(layer);
  OriginFiles origins(store);
  const std::shared_ptr<OriginFile> origin = origins.open(snapshot);
  EXPECT_EQ(origins.open(snapshot), origin);

  std::string bytes(kBytes, 'x');
  read_at(open_served(origin->file, O_RDONLY).get(), bytes, 0);
  EXPECT_EQ(bytes, bytes_of(snapshot.memory));
  EXPECT_THROW(open_served(origin->file, O_RDWR), Error);
  snapshot.memory.assign({{0, kPageBytes}, layer, 0});
  EXPECT_NE(origins.open(snapshot), origin);
}

TEST_F(ServedFiles, ChangesBuildOnTheLastAndAWholeSaveStoresOnlyWhatDiffers) {
  ChangesFile changes(kBytes);
  const Fd file = open_served(changes.file(), O_WRONLY);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed, cert-msc32-c, cert-msc51-cpp)
  // As a guest's is, this memory is aligned.
  alignas(kPageBytes) std::array<char, kBytes> memory{};
  const std::string_view all(memory.data(), memory.size());
  ExtentMap saved;
  for (int round = 0; round < 20; ++round) {
    const bool whole = round % 3 == 2;
    std::set<std::uint64_t> changed;
    for (int count = 0; count < 30; ++count) {
      const std::uint64_t start = random() % (kBytes / kPageBytes) * kPageBytes;
      if (changed.insert(start).second) memory[start] = memory[start] == 0 ? 'c' : '\0';
    }
    const std::shared_ptr<Layer> draft = store.draft();
    saved = changes.collect(saved, draft, whole, [&] {
      for (const std::uint64_t start : whole ? std::set<std::uint64_t>{0} : changed)
        write_at(file.get(), all.substr(start, whole ? kBytes : kPageBytes), start);
    });
    ASSERT_EQ(bytes_of(saved), all);
    EXPECT_EQ(draft->size(), changed.size() * kPageBytes);
  }

  const auto flood = [&] {
    for (const char fill : {'a', 'b'}) write_at(file.get(), std::string(kBytes, fill), 0);
  };
  EXPECT_THROW(changes.collect(saved, store.draft(), false, flood), Error);
}

}  // namespace
}  // namespace tercet::sandbox
