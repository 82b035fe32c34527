#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "memory/chain.h"
#include "memory/long_term_memory.h"
#include "memory/vector_graph.h"

namespace tercet::agent {
namespace {

Embedding random_direction(std::int64_t seed, std::size_t dimensions = 21) {
  std::minstd_rand random(static_cast<std::uint64_t>(short_hash(std::to_string(seed))));
  Embedding vector(dimensions);
  for (float& value : vector) value = std::normal_distribution<float>()(random);
  return unit_vector(std::move(vector));
}

struct StandInModel {
  std::string weights = "a";
  std::size_t texts_embedded = 0;
  int calls_until_down = -1;
};

// Equal texts meet, and all others are unrelated. The real model is tested through the command.
class StandInEmbedder final : public Embedder {
 public:
  explicit StandInEmbedder(StandInModel& model) : model_(model) {}
  std::string name() const override { return "stand-in"; }
  std::string identity() const override { return name(); }
  bool fits(std::string_view /*text*/) const override { return true; }
  std::vector<Embedding> embed(const std::vector<std::string>& texts) override {
    if (model_.calls_until_down == 0) throw Error(Fault::unavailable, "down");
    if (std::ranges::count(texts, "refused") > 0) throw Error(Fault::invalid, "too long");
    --model_.calls_until_down;
    model_.texts_embedded += texts.size();
    std::vector<Embedding> vectors(texts.size());
    std::ranges::transform(texts, vectors.begin(), [&](const std::string& text) {
      return random_direction(short_hash(model_.weights + text));
    });
    return vectors;
  }

 private:
  StandInModel& model_;
};

std::vector<Document> numbered_documents(int count, const std::string& start = "fact ") {
  std::vector<Document> documents(static_cast<std::size_t>(count));
  for (int number = 0; Document& document : documents) {
    document = {std::to_string(number), start + std::to_string(number)};
    ++number;
  }
  return documents;
}

class LongTermTest : public testing::Test {
 protected:
  std::unique_ptr<LongTermMemory> open(StandInModel& with) {
    return std::make_unique<LongTermMemory>(store, std::make_unique<StandInEmbedder>(with),
                                            [&](const std::string& text) { notices += text + '\n'; });
  }
  std::unique_ptr<LongTermMemory> open() { return open(model); }

  std::filesystem::path derived_file(std::string_view suffix) const {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(scratch.path / "memory"))
      if (entry.path().extension() == suffix) return entry.path();
    return {};
  }

  ScratchFolder scratch{std::filesystem::temp_directory_path()};
  Store store{scratch.path};
  StandInModel model;
  std::string notices;
};

TEST_F(LongTermTest, RandomChangesFromTwoUsersMatchAPlainMap) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  std::array users = {open(), open()};
  std::map<std::string, std::string> expected;
  for (int turn = 0; turn < 150; ++turn) {
    auto& user = users.at(random() % 2);
    const std::string name = "doc" + std::to_string(random() % 12);
    if (const auto choice = random() % 10; choice < 6) {
      expected[name] = "text " + std::to_string(random() % 20);
      user->remember({{name, expected[name]}}, Sync::later);
    } else if (choice < 9 && expected.erase(name) > 0) {
      EXPECT_EQ(user->forget({name}), 1);
    } else {
      users = {};
      if (random() % 3 == 0) std::filesystem::remove_all(scratch.path / "memory");
      users = {open(), open()};
    }
    std::set<std::string> texts;
    for (const auto& [document, text] : expected) texts.insert(text);
    const auto found = users.at(random() % 2)->recall("anything", 100);
    ASSERT_EQ(found.size(), texts.size()) << turn;
    for (const Recalled& passage : found) ASSERT_EQ(expected[passage.document], passage.text) << turn;
  }
}

TEST_F(LongTermTest, RememberingAgainCostsOnlyWhatChanged) {
  const auto memory = open();
  EXPECT_EQ(memory->remember({{"manual", "# A\none\n# B\ntwo"}, {"", "a note"}}).added, 2);
  const std::size_t embedded = model.texts_embedded;
  const std::int64_t records = store.verify().records;
  const std::int64_t commits = store.durable_commits();
  EXPECT_EQ(memory->remember({{"", "a note"}}).unchanged, 1);
  EXPECT_EQ(store.verify().records, records);
  EXPECT_EQ(memory->remember({{"manual", "# A\none\n# B\nthree"}}, Sync::later).replaced, 1);
  EXPECT_EQ(model.texts_embedded, embedded + 1);
  EXPECT_EQ(store.durable_commits(), commits);
  EXPECT_EQ(memory->recall("# B\nthree", 1).at(0).line, 4);
  EXPECT_TRUE(store.runs().empty());
  expect_fault(Fault::invalid, "no text", [&] { memory->remember({{"blank", " \n"}}); });
}

TEST_F(LongTermTest, AFileReplacesItsOwnRecordsAndAFolderIsForgottenWhole) {
  const auto memory = open();
  memory->remember(
      {{"/d/f#1", "one", "/d/f"}, {"/d/f#2", "two", "/d/f"}, {"/d/g", "g", "/d/g"}, {"/d2/h", "h", "/d2/h"}});
  EXPECT_EQ(memory->remember({{"/d/f#2", "two", "/d/f"}}).deleted, 1);
  expect_fault(Fault::not_found, "typo", [&] { memory->forget({"/d", "typo"}); });
  EXPECT_EQ(memory->forget({"/d"}), 2);
  EXPECT_EQ(memory->documents().at(0).name, "/d2/h");
  EXPECT_EQ(memory->forget({"/d2/h"}), 1);
  EXPECT_TRUE(memory->recall("h", 5).empty());
}

TEST_F(LongTermTest, AnotherModelIsRefusedUntilItRebuilds) {
  const auto old_user = open();
  old_user->remember(numbered_documents(3));
  StandInModel retrained{"b"};
  const auto new_user = open(retrained);
  expect_fault(Fault::conflict, "model has changed", [&] { new_user->recall("fact 1", 1); });
  expect_fault(Fault::conflict, "--rebuild", [&] { new_user->remember({{"x", "x"}}); });
  new_user->rebuild();
  EXPECT_EQ(new_user->documents().size(), 3);
  EXPECT_NEAR(new_user->recall("fact 1", 1).at(0).score, 1, 1e-5);
  expect_fault(Fault::conflict, "model has changed", [&] { old_user->recall("fact 1", 1); });
  expect_fault(Fault::conflict, "model has changed", [&] { old_user->remember({{"x", "x"}}); });

  // The log knows the model, so losing the index does not lose the check.
  std::filesystem::remove_all(scratch.path / "memory");
  expect_fault(Fault::conflict, "model has changed", [&] { open()->recall("fact 1", 1); });
}

TEST_F(LongTermTest, DocumentsWaitInTheLogWhileTheEmbedderIsDown) {
  model.calls_until_down = 2;
  const std::int64_t waiting = open()->remember(numbered_documents(200)).waiting;
  EXPECT_GT(waiting, 0);
  EXPECT_LT(waiting, 200);
  EXPECT_EQ(open()->remember({{"late", "late"}}).waiting, waiting + 1);
  EXPECT_NE(notices.find("once the embedder answers"), std::string::npos);
  model = {};
  EXPECT_EQ(open()->recall("late", 1).at(0).document, "late");
  EXPECT_EQ(model.texts_embedded, waiting + 3);  // with the late one, the probe and the query
}

TEST_F(LongTermTest, ADocumentThatTheEmbedderRefusesHidesNoOther) {
  const auto memory = open();
  memory->remember({{"good", "fine"}});
  expect_fault(Fault::invalid, "too long", [&] { memory->remember({{"bad", "refused"}}); });
  EXPECT_EQ(memory->recall("fine", 9).at(0).document, "good");
  EXPECT_NE(notices.find("cannot be found yet"), std::string::npos);
  memory->forget({"bad"});
  EXPECT_EQ(memory->remember({{"next", "also fine"}}).waiting, 0);
}

TEST_F(LongTermTest, DamageToWhatIsDerivedLosesNothing) {
  open()->remember(numbered_documents(300));
  replace_file(derived_file(".hnsw"), read_file(derived_file(".hnsw")).replace(500, 4, "junk"));
  EXPECT_EQ(open()->recall("fact 9", 1).at(0).document, "9");
  EXPECT_NE(notices.find("is damaged"), std::string::npos);

  replace_file(derived_file(".db"), std::string(9000, 'x'));
  expect_fault(Fault::corrupt, "remember --rebuild", [&] { open()->recall("fact 9", 1); });
  open()->rebuild();
  EXPECT_EQ(open()->recall("fact 9", 1).at(0).document, "9");
}

TEST_F(LongTermTest, ReplacedPassagesLeaveTheGraph) {
  const auto memory = open();
  memory->remember(numbered_documents(400));
  const auto size = std::filesystem::file_size(derived_file(".hnsw"));
  for (const char* start : {"second ", "third "}) memory->remember(numbered_documents(400, start));
  EXPECT_LT(std::filesystem::file_size(derived_file(".hnsw")), size * 5 / 4);
  EXPECT_EQ(open()->recall("third 5", 1000).size(), 400);
}

TEST_F(LongTermTest, AnIndexThatIsAheadOfTheLogFollowsItBack) {
  const ScratchFolder restored(std::filesystem::temp_directory_path());
  open()->remember({{"a", "in the backup"}});
  for (const char* name : {"agent.db", "agent.db-wal"}) std::filesystem::copy(scratch.path / name, restored.path);
  open()->remember({{"a", "after it"}, {"b", "also after"}});
  std::filesystem::copy(scratch.path / "memory", restored.path / "memory", std::filesystem::copy_options::recursive);
  Store older(restored.path);
  const auto found = LongTermMemory(older, std::make_unique<StandInEmbedder>(model)).recall("after it", 9);
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].text, "in the backup");
}

TEST_F(LongTermTest, WritersAtOnceLoseNothing) {
  const auto write = [&](const std::string& writer) {
    StandInModel same;
    LongTermMemory memory(store, std::make_unique<StandInEmbedder>(same));
    for (const Document& document : numbered_documents(20, writer)) memory.remember({{"", document.text}}, Sync::later);
  };
  {
    const std::array threads = {std::jthread(write, "a"), std::jthread(write, "b"), std::jthread(write, "c")};
  }
  EXPECT_EQ(open()->recall("a1", 100).size(), 60);
}

TEST_F(LongTermTest, FormatOneIsRead) {
  store.create_run({.id = ".memory"}, {{{0, "remember", R"({"name":"a","source":"","text":"kept"})"},
                                        {0, "remember", R"({"name":"b","source":"/f","text":"gone"})"},
                                        {0, "forget", R"({"name":"b"})"}}});
  store.create_run({.id = ".embedder"}, {{{0, "embedder", R"({"identity":"served:m","name":"old m","probe":[1.0]})"}}});
  expect_fault(Fault::conflict, "embedded by old m", [&] { open()->recall("gone", 9); });
  open()->rebuild();
  EXPECT_EQ(open()->recall("gone", 9).at(0).text, "kept");
  store.open_run(".memory").commit({{{0, "merge", "{}"}}});
  expect_fault(Fault::corrupt, "newer Tercet", [&] { open()->documents(); });
}

TEST(Graph, ASavedGraphFindsTheTrueNeighboursAmongThoseKept) {
  const ScratchFolder scratch(std::filesystem::temp_directory_path());
  constexpr std::size_t kDimensions = 8;
  std::map<std::int64_t, Embedding> kept;
  std::vector<std::int64_t> labels;
  VectorGraph built(kDimensions);
  for (std::int64_t label = 0; label < 4200; ++label) {
    const Embedding vector = random_direction(label, kDimensions);
    built.add(label, vector);
    if (label % 5 == 0) continue;
    kept[label] = vector;
    labels.push_back(label);
  }
  built.save(scratch.path / "graph");
  VectorGraph graph(kDimensions, scratch.path / "graph");
  EXPECT_TRUE(graph.keep_only(labels).empty());
  for (std::int64_t seed = -1; seed > -20; --seed) {
    const Embedding query = random_direction(seed, kDimensions);
    const auto best = std::ranges::max(labels, {}, [&](std::int64_t label) { return similarity(query, kept[label]); });
    const auto found = graph.nearest(query, 5);
    EXPECT_EQ(std::ranges::count(found, best), 1);
    for (const std::int64_t label : found) EXPECT_TRUE(kept.contains(label));
  }
}

TEST(ServedEmbedding, OrdersByIndexAndNoticesASwappedModel) {
  std::string reply = R"({"data":[{"index":1,"embedding":[0,2]},{"index":0,"embedding":[3,4]}]})";
  const auto embedder = served_embedder("m", [&](const std::string&) { return reply; });
  EXPECT_EQ(embedder->embed({"a"}), (std::vector<Embedding>{{0.6F, 0.8F}}));
  reply = R"({"data":[{"embedding":[3,4]},{"embedding":[1,1]}]})";
  expect_fault(Fault::conflict, "model has changed", [&] { embedder->embed({"a"}); });
  for (const char* bad :
       {"<html>", "[]", R"({"data":[{"embedding":[0,1]}]})", R"({"data":[{"embedding":[0,0]},{"embedding":[0,1]}]})",
        R"({"data":[{"embedding":[1]},{"embedding":[0,1]}]})",
        R"({"data":[{"index":5,"embedding":[1]},{"embedding":[1]}]})",
        R"({"data":[{"index":1,"embedding":[1]},{"embedding":[1]}]})"}) {
    reply = bad;
    expect_fault(Fault::invalid, "not a list of embeddings", [&] { embedder->embed({"a"}); });
  }
}

}  // namespace
}  // namespace tercet::agent
