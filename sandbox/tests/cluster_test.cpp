#include <algorithm>
#include <future>
#include <map>

#include "cluster/collector.h"
#include "cluster/depot.h"
#include "cluster/identity.h"
#include "cluster/membership.h"
#include "cluster/sandbox_entry.h"
#include "cluster/source_table.h"
#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "manager/local_catalog.h"
#include "manager/templates.h"
#include "tests/s3_support.h"

namespace tercet::sandbox {
namespace {

std::vector<Member> open_members(int count) {
  std::vector<Member> members;
  members.reserve(count);
  for (int i = 0; i < count; ++i)
    members.push_back({.id = std::to_string(i), .state = MemberState::up, .cpus = 4, .has_room = true});
  return members;
}

TEST(Placement, RoomComesFirstAndThenLayers) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    std::vector<Member> members = open_members(4);
    members[0].state = MemberState::draining;
    members[1].has_room = false;
    members[2].running = 5;
    std::vector<Member> ranked = rank_members(members, {"0", "1", "2"}, seed);
    ASSERT_EQ(ranked.size(), 3);
    EXPECT_EQ(ranked[0].id + ranked[1].id + ranked[2].id, "231");
    members[2].running = 11;
    EXPECT_EQ(rank_members(members, {"0", "1", "2"}, seed)[0].id, "3");
  }
}

TEST(Placement, LoadFollowsTheProcessors) {
  std::vector<Member> members = open_members(3);
  members[2].cpus = 16;
  for (std::uint64_t seed = 0; seed < 2400; ++seed) ++members[std::stoi(rank_members(members, {}, seed)[0].id)].running;
  for (const Member& member : members) EXPECT_NEAR(static_cast<double>(member.running) / member.cpus, 100, 1);
}

TEST(Placement, OnlyTheKeysOfAMemberThatGoesChangeHands) {
  const std::vector<Member> before = open_members(5);
  std::vector<Member> after = before;
  after[3].state = MemberState::gone;
  std::map<std::string, int> shares;
  for (int key = 0; key < 1000; ++key) {
    const std::string first = member_for(before, std::to_string(key), true)->id;
    const std::string second = member_for(after, std::to_string(key), true)->id;
    EXPECT_EQ(first == second, first != "3");
    ++shares[second];
  }
  for (const auto& [id, share] : shares) EXPECT_NEAR(share, 250, 60);
  EXPECT_EQ(member_for({after[3]}, "any", false), nullptr);
}

TEST(AdvertisedAddresses, TakeTheListeningPortUnlessTheyHaveOne) {
  const auto address = [](const char* given, const char* listening) {
    return advertised_address({.advertise = given, .listening_host = listening, .listening_port = 3000}, "127.0.0.1");
  };
  EXPECT_EQ(address("", "10.0.0.5"), "10.0.0.5:3000");
  EXPECT_EQ(address("", "0.0.0.0"), host_name() + ":3000");
  EXPECT_EQ(address("node", "0.0.0.0"), "node:3000");
  EXPECT_EQ(address("[fd00::1]", "[::]"), "[fd00::1]:3000");
  EXPECT_EQ(address("[fd00::1]:80", "[::]"), "[fd00::1]:80");
  for (const char* bad : {"fd00::1", "node:", "node:0", ":80", "http://node", "[fd00::1"})
    expect_fault(Fault::invalid, "HOST:PORT", [&] { address(bad, "0.0.0.0"); });
  for (const char* everywhere : {"0.0.0.0", "0.0.0.0:3000", "[::]:3000"})
    expect_fault(Fault::invalid, "cannot connect", [&] { address(everywhere, "0.0.0.0"); });
}

class RealFleet : public WithS3 {
 protected:
  void SetUp() override {
    const std::string given = environment_value("TERCET_TEST_ETCD");
    if (given.empty()) GTEST_SKIP() << "it needs etcd and S3, so e2e/test_fleet.py runs it";
    WithS3::SetUp();
    etcd = std::make_unique<Etcd>(given, '/' + to_hex(random_bytes(8)) + '/');
    charter = open_charter(*etcd, *bucket, "key");
    store = std::make_unique<LayerStore>(folder.path, bucket);
  }

  StoredSnapshot new_snapshot() {
    Snapshot snapshot;
    const std::shared_ptr<Layer> draft = store->draft();
    snapshot.disk.assign({{0, 4096}, draft, draft->append(noise(4096))});
    return store_snapshot(std::move(snapshot), *store);
  }

  bool refer_to(const StoredSnapshot& snapshot, const Etcd::Condition& secured) {
    EtcdChange change =
        SourceTable(*etcd).plan_put({{.info = {.id = derived_id('s', snapshot.id)}, .snapshot = snapshot.id}});
    change.conditions.push_back(secured);
    return etcd->transact(change.conditions, change.operations).held;
  }

  bool is_stored(const StoredSnapshot& snapshot) {
    return bucket->has(kManifestObjects + snapshot.id) && bucket->has(kLayerObjects + *snapshot.layers.begin());
  }

  ScratchFolder folder{std::filesystem::temp_directory_path()};
  std::unique_ptr<Etcd> etcd;
  Charter charter;
  std::unique_ptr<LayerStore> store;
};

TEST_F(RealFleet, AScanSeesOneInstantOverItsPages) {
  std::vector<Etcd::Operation> puts;
  puts.reserve(2500);
  for (int i = 0; i < 2500; ++i) puts.push_back(Etcd::put("many/" + std::to_string(10'000 + i), std::string(1, '\0')));
  ASSERT_TRUE(etcd->transact({Etcd::absent("many/")}, puts).held);
  int seen = 0;
  etcd->scan("many/", [&](const Etcd::Entry& entry) {
    if (seen == 0) etcd->transact({}, {Etcd::erase("many/")});
    EXPECT_EQ(entry.key + entry.value, "many/" + std::to_string(10'000 + seen++) + '\0');
  });
  EXPECT_EQ(seen, 2500);
  EXPECT_TRUE(etcd->names_under("many/").empty());
}

TEST_F(RealFleet, ACommitHoldsOnlyInItsEpochAndInOrder) {
  constexpr std::array<std::uint64_t, 5> kCounters{1, 2, 9, 10, 11};
  const auto any_entry = [&] { return SandboxEntry{kCounters[below(5)], kCounters[below(5)], "m", "h", "{}"}; };
  EXPECT_FALSE(etcd->transact(any_entry().follows_stored("i"), {}).held) << "a removed sandbox stays removed";
  for (int round = 0; round < 100; ++round) {
    const SandboxEntry stored = any_entry();
    const SandboxEntry next = any_entry();
    etcd->transact({}, {Etcd::put(sandbox_key("i"), stored.encode())});
    EXPECT_EQ(etcd->transact(next.follows_stored("i"), {}).held,
              next.epoch == stored.epoch && next.generation > stored.generation);
  }
}

TEST_F(RealFleet, SourcesBehaveAsInASingleServersCatalog) {
  const StoredSnapshot snapshot = new_snapshot();
  LocalCatalog model(folder.path / "model.sqlite");
  const SourceTable table(*etcd);
  const auto any_id = [&] { return derived_id('t', std::to_string(below(8))); };
  const auto any_word = [&] { return std::array<std::string, 5>{"", "a", "a/", "a/b", "\tü"}[below(5)]; };
  const auto texts = [](const std::vector<SourceRecord>& sources) {
    std::vector<std::string> encoded;
    std::ranges::transform(sources, std::back_inserter(encoded), [](const auto& each) { return encode_record(each); });
    return encoded;
  };
  for (int step = 0; step < 100; ++step) {
    const SourceRecord source{.info = {.id = any_id(), .name = any_word(), .build = {any_id(), any_word()}},
                              .snapshot = snapshot.id,
                              .image_digest = any_word()};
    if (below(4) == 0) {
      model.remove_sources({source.info.id});
      table.remove(source.info.id);
    } else {
      model.put({source}, snapshot);
      const EtcdChange change = table.plan_put({source});
      ASSERT_TRUE(etcd->transact(change.conditions, change.operations).held);
    }
    ASSERT_EQ(texts(table.all()), texts(model.sources(true)));
    const auto field = static_cast<SourceField>(below(3));
    const std::string word = below(2) == 0 ? any_id() : any_word();
    ASSERT_EQ(texts(table.with(field, word)), texts(model.sources_with(field, word)));
    ASSERT_EQ(table.find(word).value_or(SourceRecord()).info.id,
              model.find_source(word).value_or(SourceRecord()).info.id);
  }
  for (const SourceRecord& source : table.all()) table.remove(source.info.id);
  for (const char* index : {"names/", "by-template/", "by-build-name/", "by-image/"})
    EXPECT_TRUE(etcd->names_under(index).empty()) << index;
}

TEST_F(RealFleet, AllOfABuildsTagsMoveAtOnceOrNone) {
  const SourceTable table(*etcd);
  const auto plan_tags = [&] {
    std::vector<SourceRecord> tags(65, {.info = {.build = {"t", "name"}}, .snapshot = "s", .image_digest = "d"});
    for (std::size_t i = 0; i < tags.size(); ++i) {
      tags[i].info.id = new_id('t');
      tags[i].info.name = std::to_string(i);
    }
    return table.plan_put(tags);
  };
  for (int round = 0; round < 2; ++round) {
    const EtcdChange first = plan_tags();
    const EtcdChange rival = plan_tags();
    EXPECT_TRUE(etcd->transact(first.conditions, first.operations).held);
    EXPECT_FALSE(etcd->transact(rival.conditions, rival.operations).held);
    EXPECT_EQ(table.with(SourceField::template_id, "t").size(), 65);
  }
}

TEST_F(RealFleet, TheCollectorRemovesOnlyWhatNoCommitCanReferTo) {
  Depot depot(*etcd, *bucket);
  Collector collector(*etcd, *bucket, charter, "first");
  const StoredSnapshot kept = new_snapshot();
  const StoredSnapshot slow = new_snapshot();
  ASSERT_TRUE(refer_to(kept, depot.secure(kept, *store)));
  const Etcd::Condition secured = depot.secure(slow, *store);
  bucket->put("layers/notes.txt", "someone else's");

  EXPECT_EQ(collector.pass([] { return true; }), 0);
  std::atomic<int> asked = 0;
  EXPECT_EQ(collector.pass([&] { return asked++ == 0 || !refer_to(slow, secured); }), 2) << "not once it is at work";
  EXPECT_FALSE(is_stored(slow));
  EXPECT_FALSE(refer_to(slow, secured));

  depot.follow_collector();
  EXPECT_TRUE(refer_to(slow, depot.secure(slow, *store)));
  for (int pass = 0; pass < 3; ++pass) EXPECT_EQ(collector.pass([] { return true; }), 0);
  EXPECT_TRUE(is_stored(kept) && is_stored(slow) && bucket->has("layers/notes.txt"));
}

TEST_F(RealFleet, TheCollectorSparesWhatIsCommittedJustBeforeItsSentence) {
  Depot depot(*etcd, *bucket);
  Collector collector(*etcd, *bucket, charter, "first");
  const StoredSnapshot late = new_snapshot();
  const Etcd::Condition secured = depot.secure(late, *store);
  collector.pass([] { return true; });
  EXPECT_EQ(collector.pass([&] { return refer_to(late, secured); }), 0);
  EXPECT_EQ(Sentence::decode(etcd->read(kSentenceKey)).marks.size(), 2);
  EXPECT_TRUE(is_stored(late));
}

TEST_F(RealFleet, ASentenceHoldsUpCommitsForAsLongAsItsAuthorMayBeAtWork) {
  const StoredSnapshot snapshot = new_snapshot();
  const Sentence sentence{.pass = 1, .done = false, .author = "first", .marks = {Sentence::mark_of(snapshot.id)}};
  etcd->transact({}, {Etcd::put(kSentenceKey, sentence.encode()), Etcd::put(Membership::lease_key("first"))});
  Depot depot(*etcd, *bucket);
  depot.follow_collector();
  auto secured = std::async(std::launch::async, [&] { return depot.secure(snapshot, *store); });

  Collector second(*etcd, *bucket, charter, "second");
  for (int pass = 0; pass < 3; ++pass) second.pass([] { return true; });
  etcd->transact({}, {Etcd::erase(Membership::lease_key("first"))});
  EXPECT_FALSE(second.conclude());
  EXPECT_FALSE(is_stored(snapshot));
  EXPECT_TRUE(second.conclude());
  EXPECT_TRUE(refer_to(snapshot, secured.get()));
}

TEST_F(RealFleet, TheCollectorRemovesNothingOnceRecordsOrManifestsAreLost) {
  Depot depot(*etcd, *bucket);
  const StoredSnapshot snapshot = new_snapshot();
  ASSERT_TRUE(refer_to(snapshot, depot.secure(snapshot, *store)));
  bucket->put(kManifestObjects + snapshot.id, "damaged");
  Collector collector(*etcd, *bucket, charter, "first");
  expect_fault(Fault::corrupt, "nothing is removed", [&] { collector.pass([] { return true; }); });

  etcd->transact({}, {Etcd::erase("charter"), Etcd::erase("founded"), Etcd::erase(kSourceKeys)});
  for (int pass = 0; pass < 3; ++pass) EXPECT_EQ(collector.pass([] { return true; }), 0);
  EXPECT_TRUE(is_stored(snapshot));
  expect_fault(Fault::invalid, "restore etcd's data", [&] { open_charter(*etcd, *bucket, "key"); });
}

}  // namespace
}  // namespace tercet::sandbox
