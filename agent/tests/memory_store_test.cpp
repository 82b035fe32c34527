#include <gtest/gtest.h>
#include <sqlite3.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <map>
#include <random>
#include <thread>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "memory/store.h"

namespace tercet::agent {
namespace {

using Bodies = std::vector<std::string>;

Batch one_entry(std::int64_t step, std::string body) { return {.entries = {{step, "note", std::move(body)}}}; }

Bodies bodies_of(const Store& store, std::string_view run, std::int64_t after = 0) {
  Bodies bodies;
  store.read(run, [&](const Record& record) { bodies.push_back(record.body); }, after);
  return bodies;
}

class StoreTest : public testing::Test {
 protected:
  std::filesystem::path file() const { return scratch.path / "agent.db"; }

  void run_sql(const std::string& sql) const {
    sqlite3* database = nullptr;
    sqlite3_open(file().c_str(), &database);
    EXPECT_EQ(sqlite3_exec(database, sql.c_str(), nullptr, nullptr, nullptr), SQLITE_OK) << sqlite3_errmsg(database);
    sqlite3_close(database);
  }

  void write_run(int records) const {
    Store store(scratch.path);
    RunWriter writer = store.create_run({.id = "r"});
    for (int step = 1; step <= records; ++step) writer.commit(one_entry(step, "body " + std::to_string(step)));
  }

  // The child tells the parent each step that was acknowledged, and is killed after `steps` of them.
  std::int64_t write_until_killed(std::int64_t steps) const {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe(ends.data()), 0);
    const Fd from_child(ends[0]);
    Fd to_parent(ends[1]);
    const pid_t child = fork();
    if (child == 0) {
      Store store(scratch.path);
      RunWriter writer = store.find_run("r") ? store.open_run("r") : store.create_run({.id = "r"});
      for (std::int64_t step = writer.info().step + 1;; ++step) {
        writer.commit({.entries = {{step, "call", "c"}, {step, "result", "r"}}, .outbox = {{"hub", 1, "k", "m"}}});
        if (write(to_parent.get(), &step, sizeof step) < 0) _exit(1);
      }
    }
    to_parent.reset();
    std::int64_t acknowledged = 0;
    while (read(from_child.get(), &acknowledged, sizeof acknowledged) > 0)
      if (--steps == 0) kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    return acknowledged;
  }

  ScratchFolder scratch{std::filesystem::temp_directory_path()};
};

TEST_F(StoreTest, ABatchIsOneDurableCommitAndReadsBackWhole) {
  const std::string binary("a\0\xff", 3);
  std::string id;
  {
    Store store(scratch.path);
    const std::int64_t before = store.durable_commits();
    RunWriter writer = store.create_run({.title = "task", .status = "running"}, one_entry(0, ""));
    writer.commit({{{1, "call", binary}, {1, "result", "x"}}, "done", {{"hub", 0, "key", "sent"}}});
    EXPECT_EQ(store.durable_commits() - before, 2);
    id = writer.info().id;
  }
  const Store store(scratch.path, Store::Open::existing);
  EXPECT_EQ(bodies_of(store, id), (Bodies{"", binary, "x"}));
  EXPECT_EQ(bodies_of(store, id, 2), Bodies{"x"});
  EXPECT_EQ(store.runs().at(0).status, "done");
  EXPECT_EQ(store.runs().at(0).title, "task");
  EXPECT_EQ(store.outbox("hub", 9).at(0).body, "sent");
  EXPECT_EQ(std::filesystem::status(file()).permissions(), std::filesystem::perms(0600));
  expect_fault(Fault::not_found, "no run other", [&] { bodies_of(store, "other"); });
  expect_fault(Fault::not_found, "no agent.db", [&] { Store(scratch.path / "typo", Store::Open::existing); });
}

TEST_F(StoreTest, ARunHasOneWriter) {
  Store store(scratch.path);
  Store other(scratch.path);
  {
    const RunWriter writer = store.create_run({.id = "r"});
    EXPECT_TRUE(other.has_writer("r"));
    expect_fault(Fault::conflict, "already running", [&] { store.open_run("r"); });
    expect_fault(Fault::conflict, "already running", [&] { other.open_run("r"); });
  }
  EXPECT_FALSE(other.has_writer("r"));
  expect_fault(Fault::conflict, "already a run", [&] { store.create_run({.id = "r"}); });
  expect_fault(Fault::invalid, "a run's id", [&] { store.create_run({.id = "a b"}); });

  RunWriter first = store.open_run("r");
  std::filesystem::remove(scratch.path / "agent.db-head");
  other.open_run("r").commit(one_entry(1, "theirs"));
  expect_fault(Fault::conflict, "another program", [&] { first.commit(one_entry(1, "ours")); });
}

TEST_F(StoreTest, ConnectionsOpenAndWriteAtOnce) {
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    while (threads.size() < 4)
      threads.emplace_back([&] {
        Store store(scratch.path);
        RunWriter writer = store.create_run({});
        for (int step = 0; step < 20; ++step) writer.commit(one_entry(step, "x"));
      });
  }
  EXPECT_EQ(Store(scratch.path).verify().records, 80);
}

TEST_F(StoreTest, RandomForksReadLikeCopiesAndStoreNothingTwice) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  Store store(scratch.path);
  std::vector<Bodies> expected = {{"first"}};
  store.create_run({.id = "0"}, one_entry(0, "first"));
  std::int64_t written = 1;
  for (int turn = 0; turn < 200; ++turn) {
    const std::size_t run = random() % expected.size();
    if (random() % 4 == 0) {
      const auto position = static_cast<std::int64_t>(1 + random() % expected[run].size());
      store.create_run(
          {.id = std::to_string(expected.size()), .origin = std::to_string(run), .fork_position = position},
          {.sync = Sync::later});
      Bodies shared(expected[run].begin(), expected[run].begin() + position);
      expected.push_back(std::move(shared));
    } else {
      expected[run].push_back(std::to_string(++written));
      store.open_run(std::to_string(run))
          .commit({.entries = {{turn, "note", expected[run].back()}}, .sync = Sync::later});
    }
  }
  for (std::size_t run = 0; run < expected.size(); ++run) {
    const auto after = static_cast<std::int64_t>(random() % expected[run].size());
    EXPECT_EQ(bodies_of(store, std::to_string(run)), expected[run]);
    EXPECT_EQ(bodies_of(store, std::to_string(run), after), Bodies(expected[run].begin() + after, expected[run].end()));
    EXPECT_EQ(store.record(std::to_string(run), after + 1).body, expected[run].at(static_cast<std::size_t>(after)));
  }
  EXPECT_EQ(store.verify().records, written);
  expect_fault(Fault::not_found, "no record 999", [&] { store.create_run({.origin = "0", .fork_position = 999}); });
}

TEST_F(StoreTest, ALargeResultIsStoredOnce) {
  {
    Store store(scratch.path);
    RunWriter writer = store.create_run({.id = "r"}, one_entry(0, std::string(1 << 20, 'x')));
    for (int step = 1; step <= 600; ++step) writer.commit({.entries = {{step, "turn", "short"}}, .sync = Sync::later});
    EXPECT_EQ(bodies_of(store, "r").size(), 601);
  }
  EXPECT_LT(std::filesystem::file_size(file()), (1 << 20) + (128 << 10));
}

TEST_F(StoreTest, KillsLoseNoAcknowledgedStepAndSplitNone) {
  for (std::int64_t steps = 1; steps <= 12; ++steps) {
    const std::int64_t acknowledged = write_until_killed(steps);
    Store store(scratch.path);
    const RunInfo run = store.open_run("r").info();
    EXPECT_GE(run.step, acknowledged);
    EXPECT_EQ(store.verify().records, 2 * run.step);
    EXPECT_EQ(store.outbox_depths().at(0).messages, run.step);
  }
}

TEST_F(StoreTest, ALostWriteAheadLogIsNoticed) {
  write_run(1);
  write_until_killed(5);
  std::filesystem::resize_file(scratch.path / "agent.db-wal", 9000);
  expect_fault(Fault::corrupt, "latest commits are missing", [&] { const Store store(scratch.path); });
  std::filesystem::remove(scratch.path / "agent.db-head");
  EXPECT_EQ(bodies_of(Store(scratch.path), "r").at(0), "body 1");
}

TEST_F(StoreTest, EachKindOfTamperingIsNamed) {
  const std::map<std::string, std::string> cases = {
      {"UPDATE records SET body = 'x' WHERE step = 2", "record 2 of run r does not match its hash"},
      {"UPDATE records SET kind = 'x' WHERE step = 2", "record 2 of run r does not match its hash"},
      {"UPDATE records SET time = 1 WHERE step = 3", "record 3 of run r does not match its hash"},
      {"UPDATE records SET step = 9 WHERE step = 1", "record 1 of run r does not match its hash"},
      {"DELETE FROM records WHERE step = 2", "record 2 of run r is missing"},
      {"DELETE FROM records WHERE step = 4", "latest commits are missing"},
      {"UPDATE runs SET position = 3", "belong to no run"},
      {"UPDATE runs SET hash = 'x'", "does not end where it should"},
      {"UPDATE runs SET id = 'q'", "record 1 of run q"},
      {"DROP TABLE records", "is damaged"},
      {"PRAGMA user_version = 2", "has format 2, from a newer Tercet"},
      {"PRAGMA application_id = 5", "not a store of tercet agent"}};
  for (const auto& [sql, words] : cases) {
    std::filesystem::remove(file());
    write_run(4);
    run_sql(sql);
    expect_fault(Fault::corrupt, words, [&] { Store(scratch.path).verify(); });
  }
}

TEST_F(StoreTest, ADamagedFileNeverGivesOtherRecords) {
  write_run(100);
  const std::string whole = read_file(file());
  const Bodies expected = bodies_of(Store(scratch.path), "r");
  std::vector<std::string> damaged = {"", whole.substr(0, whole.size() / 2), std::string(5000, 'x')};
  for (std::size_t at = 0; at + 64 < whole.size(); at += 1021)
    damaged.push_back(std::string(whole).replace(at, 64, 64, '\x55'));
  int refused = 0;
  for (const std::string& bytes : damaged) {
    replace_file(file(), bytes);
    try {
      EXPECT_EQ(bodies_of(Store(scratch.path), "r"), expected);
    } catch (const Error& error) {
      EXPECT_EQ(error.fault(), Fault::corrupt) << error.what();
      ++refused;
    }
  }
  EXPECT_GT(refused, 8);
}

TEST_F(StoreTest, AFailedWriteLeavesNothingAndCanBeRepeated) {
  Store store(scratch.path);
  RunWriter writer = store.create_run({.id = "r"}, one_entry(0, "kept"));
  const Batch large{{{1, "result", std::string(1 << 20, 'x')}}, "done", {{"hub", 0, "key", "sent"}}};
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{256 << 10, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  expect_fault(Fault::no_space, "the disk is full", [&] { writer.commit(large); });
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_NE(std::signal(SIGXFSZ, handler), SIG_ERR);

  EXPECT_EQ(bodies_of(store, "r"), Bodies{"kept"});
  EXPECT_TRUE(store.outbox_depths().empty());
  writer.commit(large);
  EXPECT_EQ(store.verify().records, 2);
}

TEST_F(StoreTest, TheOutboxGoesByPriorityThenAgeAndTheInboxTakesAKeyOnce) {
  Store store(scratch.path);
  store.enqueue({{"hub", 2, "meta", "1"},
                 {"hub", 1, "log1", "22"},
                 {"else", 0, "x", ""},
                 {"hub", 0, "critical", "333"},
                 {"hub", 1, "log2", ""}});
  Bodies keys;
  for (const OutboxMessage& message : store.outbox("hub", 9)) keys.push_back(message.key);
  EXPECT_EQ(keys, (Bodies{"critical", "log1", "log2", "meta"}));
  EXPECT_EQ(store.outbox("hub", 9, 1).size(), 1);
  store.remove_sent({store.outbox("hub", 1).at(0).number});
  EXPECT_EQ(store.outbox("hub", 1).at(0).key, "log1");
  run_sql("UPDATE outbox SET body = '23' WHERE key = 'log1'");
  expect_fault(Fault::corrupt, "checksum", [&] { store.outbox("hub", 1); });

  EXPECT_EQ(store.receive({{"a", 0, "k", "1"}, {"b", 0, "k", "2"}, {"a", 0, "k", "3"}}), 2);
  EXPECT_EQ(store.receive({{"a", 0, "k", "4"}}), 0);
  EXPECT_EQ(store.inbox(1, 9).at(0).body, "2");
}

// The hashes were worked out from the format's description, without this code. Never change this store.
TEST_F(StoreTest, FormatOneOpens) {
  run_sql(R"(
    PRAGMA application_id = 1416782708; PRAGMA user_version = 1;
    CREATE TABLE runs (number INTEGER PRIMARY KEY, id UNIQUE, status, caller, origin, fork_position, created, updated,
                       position, step, hash);
    CREATE TABLE titles (run INTEGER PRIMARY KEY, title);
    CREATE TABLE records (key INTEGER PRIMARY KEY, step, time, hash, kind, body);
    CREATE TABLE outbox (number INTEGER PRIMARY KEY AUTOINCREMENT, destination, priority, time, checksum, key, body);
    CREATE TABLE inbox (number INTEGER PRIMARY KEY, sender, priority, time, checksum, key, body, UNIQUE (sender, key));
    CREATE TABLE settings (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
    INSERT INTO settings VALUES ('.id', '0123456789abcdef');
    INSERT INTO titles VALUES (1, 'count the valves');
    INSERT INTO records VALUES (4294967297, 3, 1700000000000000,
      x'6e3bb4e07adf2f3b3aa8f09cabefdc04f27cb2069bf2bf5d6ed8832d237fc12c', 'note', 'seven');
    INSERT INTO runs SELECT 1, 'old', 'done', '', '', 0, time, time, 1, 3, hash FROM records;
    INSERT INTO outbox VALUES (1, 'hub', 1, 1700000000000000, 3792001993853735351, 'key', 'news');)");
  Store store(scratch.path);
  EXPECT_EQ(store.id(), "0123456789abcdef");
  EXPECT_EQ(store.runs().at(0).title, "count the valves");
  EXPECT_EQ(store.outbox("hub", 1).at(0).body, "news");
  store.open_run("old").commit(one_entry(4, "eight"));
  EXPECT_EQ(bodies_of(store, "old"), (Bodies{"seven", "eight"}));
}

}  // namespace
}  // namespace tercet::agent
