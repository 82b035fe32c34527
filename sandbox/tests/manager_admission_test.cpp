#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <future>
#include <random>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "manager/admission.h"

namespace tercet::sandbox {
namespace {

// Files in the form of /proc's and the control groups'.
class StandInHost {
 public:
  StandInHost() { set_available(8192); }

  void put(const std::string& name, const std::string& text) const {
    make_folder((folder_.path / name).parent_path());
    replace_file(folder_.path / name, text);
  }
  void put_mib(const std::string& name, std::uint64_t mib) const { put(name, std::to_string(mib * kMiB) + "\n"); }
  void set_available(int mib) const {
    put("meminfo", "MemTotal:  8388608 kB\nMemFree:  1 kB\nMemAvailable:  " + std::to_string(mib * 1024) + " kB\n");
  }
  void mount_groups(const std::string& root, const std::string& type) const {
    put("self/mountinfo", "20 1 8:1 / / rw - ext4 /dev/sda rw\n40 36 0:36 " + root + ' ' +
                              (folder_.path / "groups").string() + " rw shared:9 - " + type + "\n");
  }
  HostMemory memory() const { return HostMemory(folder_.path); }
  std::pair<int, int> total_and_available() const {
    const HostMemory::Reading reading = memory().read();
    return {reading.total / kMiB, reading.available / kMiB};
  }

 private:
  ScratchFolder folder_{std::filesystem::temp_directory_path()};
};

void wait_until_true(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

std::vector<MemoryUse> planned(std::vector<MemoryUse> guests, std::uint64_t limit_mib, Shortage shortage = {}) {
  std::vector<MemoryUse*> pointers;
  pointers.reserve(guests.size());
  for (MemoryUse& guest : guests) pointers.push_back(&guest);
  plan_relief(pointers, limit_mib * kMiB, shortage);
  return guests;
}

MemoryUse guest_of(std::uint64_t mib, std::uint64_t floor_mib, bool grows) {
  return {mib * kMiB, (grows ? mib - 1 : mib) * kMiB, floor_mib * kMiB, true};
}

TEST(HostMemory, IsTheTightestOfTheMachineAndEachUnifiedGroup) {
  const StandInHost host;
  host.set_available(5000);
  EXPECT_EQ(host.total_and_available(), std::pair(8192, 5000));

  host.mount_groups("/", "cgroup2 cgroup2 rw");
  host.put("self/cgroup", "0::/slice/service\n");
  host.put("groups/slice/service/memory.max", "max\n");
  EXPECT_EQ(host.total_and_available(), std::pair(8192, 5000));
  host.put_mib("groups/slice/memory.max", 2000);
  host.put_mib("groups/slice/memory.current", 1900);
  host.put("groups/slice/memory.stat", "anon 5\ninactive_file 104857600\nactive_file 209715200\n");
  EXPECT_EQ(host.total_and_available(), std::pair(2000, 400));
  host.put_mib("groups/slice/service/memory.high", 1000);
  host.put_mib("groups/slice/service/memory.current", 1200);
  EXPECT_EQ(host.total_and_available(), std::pair(1000, 0));
}

TEST(HostMemory, FindsAContainersGroupOfTheFirstVersion) {
  const StandInHost host;
  host.mount_groups("/docker/abc", "cgroup cgroup rw,memory");
  host.put("self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n");
  host.put_mib("groups/memory.limit_in_bytes", 1024);
  host.put_mib("groups/memory.usage_in_bytes", 1000);
  host.put("groups/memory.stat", "inactive_file 1\ntotal_inactive_file 104857600\ntotal_active_file 0\n");
  EXPECT_EQ(host.total_and_available(), std::pair(1024, 124));
}

TEST(Pressure, ShedsThenHoldsThenEvicts) {
  const std::vector guests{guest_of(300, 20, true), guest_of(570, 20, false), guest_of(30, 20, true)};
  const auto outcome = [&](std::uint64_t limit, std::uint64_t wanted) {
    std::string text;
    for (const MemoryUse& guest : planned(guests, limit, {wanted * kMiB}))
      text += std::string(guest.held ? "H" : "") + ".se"[static_cast<int>(guest.relief)];
    return text;
  };
  EXPECT_EQ(outcome(1100, 0), "...");
  EXPECT_EQ(outcome(1100, 10), ".s.");
  EXPECT_EQ(outcome(950, 0), ".s.");
  EXPECT_EQ(outcome(890, 0), "H.s.");
  EXPECT_EQ(outcome(200, 0), "HssH.");
  EXPECT_EQ(outcome(50, 0), "HssHe");
}

TEST(Pressure, IdleGuestsGoFirstAndMakeWayOnlyForTheEvicted) {
  std::vector guests{guest_of(60, 60, false), guest_of(30, 30, false)};
  guests[1].idle = true;
  const auto evicted = [&](std::uint64_t limit, Shortage shortage) {
    const std::vector<MemoryUse> after = planned(guests, limit, shortage);
    return std::pair(after[0].relief == Relief::evict, after[1].relief == Relief::evict);
  };
  EXPECT_EQ(evicted(80, {}), std::pair(false, true));
  EXPECT_EQ(evicted(100, {50 * kMiB, false}), std::pair(false, false));
  EXPECT_EQ(evicted(100, {50 * kMiB, true}), std::pair(false, true));
}

TEST(Pressure, AlwaysPlansItsWayBelowTheLimitAndEvictsOnlyIfItMust) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<MemoryUse> guests(random() % 20);
    for (MemoryUse& guest : guests) {
      const std::uint64_t floor = 1 + random() % 80;
      guest = guest_of(floor + (random() % 2) * (16 + random() % 400), floor, random() % 2 == 0);
    }
    const std::uint64_t limit = random() % 3000;
    std::uint64_t floors = 0;
    std::uint64_t left = 0;
    bool evicts = false;
    for (const MemoryUse& guest : planned(guests, limit)) {
      floors += guest.floor;
      evicts |= guest.relief == Relief::evict;
      if (guest.relief != Relief::evict) left += guest.relief == Relief::shed ? guest.floor : guest.bytes;
    }
    EXPECT_LE(left, limit * kMiB);
    EXPECT_EQ(evicts, floors > limit * kMiB);
  }
}

TEST(Pressure, OnlyGuestsThatKeepTheCoresBusyYield) {
  std::array<ProcessorUse, 4> guests;
  std::array pointers{guests.data(), &guests[1], &guests[2], &guests[3]};
  const auto second = [&](std::array<int, 4> milliseconds) {
    for (std::size_t i = 0; i < guests.size(); ++i) guests[i].last_second = std::chrono::milliseconds(milliseconds[i]);
    plan_priorities(pointers, 2);
    return std::ranges::count_if(guests, &ProcessorUse::yields);
  };
  EXPECT_EQ(second({600, 600, 600, 1}), 0);
  EXPECT_EQ(second({600, 600, 600, 1}), 0);
  EXPECT_EQ(second({600, 600, 600, 200}), 3);
  EXPECT_EQ(second({100, 100, 100, 1}), 0);
  EXPECT_EQ(second({990, 990, 1, 1}), 0);
}

TEST(Admission, RefusesWhenFullAndLetsAWaiterInWhenAGuestLeaves) {
  const StandInHost host;
  Admission admission(128 * kMiB, std::chrono::hours(1), host.memory());
  auto first = admission.enter({});
  const auto second = admission.enter({});
  EXPECT_FALSE(admission.has_room({}));
  expect_fault(Fault::busy, "no memory for another guest", [&] { admission.enter({.patience = Patience::none}); });
  expect_fault(Fault::conflict, "enough", [&] { admission.enter({}, [] { throw Error(Fault::conflict, "enough"); }); });

  auto newcomer = std::async(std::launch::async, [&] { return admission.enter({}); });
  wait_until_true([&] { return admission.status().waiting == 1; });
  auto evicted = std::async(std::launch::async, [&] { return admission.enter({.returns = true}); });
  wait_until_true([&] { return admission.status().waiting == 2; });
  first.reset();
  auto returned = evicted.get();
  EXPECT_EQ(admission.status().waiting, 1);
  returned.reset();
  EXPECT_TRUE(newcomer.get());
}

TEST(Admission, FollowsWhatOthersLeaveOfTheHost) {
  const StandInHost host;
  const Admission admission(0, std::chrono::seconds(0), host.memory());
  EXPECT_EQ(admission.status().budget, (8192 - 256) * kMiB);
  EXPECT_TRUE(admission.has_room({}));
  host.set_available(300);
  wait_until_true([&] { return !admission.has_room({}); });
  host.set_available(400);
  wait_until_true([&] { return admission.has_room({}); });
}

TEST(Admission, ABurstWaitsItsTurnAndNoneOfItFails) {
  const StandInHost host;
  Admission admission(0, std::chrono::seconds(0), host.memory());
  std::vector<std::future<void>> starts(100);
  for (std::future<void>& start : starts)
    start = std::async(std::launch::async, [&] {
      const auto tenancy = admission.enter({});
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    });
  for (std::future<void>& start : starts) EXPECT_NO_THROW(start.get());
  EXPECT_EQ(admission.status().free, admission.status().budget / 100 * kAdmitPercent);
}

}  // namespace
}  // namespace tercet::sandbox
