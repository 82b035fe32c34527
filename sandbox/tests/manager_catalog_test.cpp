#include <gtest/gtest.h>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "manager/local_catalog.h"

namespace tercet::sandbox {
namespace {

class Catalogs : public testing::Test {
 protected:
  StoredSnapshot snapshot_of(const std::string& bytes) {
    const auto draft = store.draft();
    Snapshot snapshot;
    snapshot.disk.assign({{0, bytes.size()}, draft, draft->append(bytes)});
    return store_snapshot(snapshot, store);
  }

  ScratchFolder folder{testing::TempDir()};
  std::filesystem::path file = folder.path / "catalog.sqlite";
  LayerStore store{folder.path};
};

TEST(Records, KeepTheNearestAncestorsAndReadWithoutAny) {
  Ancestors line;
  for (int parent = 0; parent < 20; ++parent) line = descend_from(std::to_string(parent), line);
  EXPECT_EQ(line.front() + ' ' + line.back(), "19 4");
  EXPECT_EQ(decode_sandbox(encode_record(SandboxRecord{.info = {.ancestors = line}})).info.ancestors, line);
  EXPECT_EQ(decode_source(encode_record(SourceRecord{.info = {.ancestors = line}})).info.ancestors, line);
  const std::string released = encode_record(SandboxRecord{});
  EXPECT_EQ(released.find("ancestors"), std::string::npos);
  EXPECT_TRUE(decode_sandbox(released).info.ancestors.empty());
}

TEST_F(Catalogs, AStaleGenerationIsRefused) {
  LocalCatalog catalog(file);
  const StoredSnapshot head = snapshot_of("a");
  SandboxRecord record{.info = {.id = "i1"}, .head = head.id};
  catalog.put(record, Sync::later, &head);
  SandboxRecord stale = record;
  catalog.put(record, Sync::later);
  expect_fault(Fault::conflict, "i1", [&] { catalog.put(stale, Sync::later); });
  EXPECT_EQ(catalog.sandboxes().at(0).generation, 2);
}

TEST_F(Catalogs, LayersAreReferencedForAsLongAsAnythingNeedsThem) {
  LocalCatalog catalog(file);
  const StoredSnapshot first = snapshot_of("a");
  const StoredSnapshot second = snapshot_of("b");
  SandboxRecord record{.info = {.id = "i1"}, .head = first.id};
  const SourceRecord kept{.info = {.id = "s1", .name = "latest"}, .snapshot = first.id};
  catalog.put(record, Sync::now, &first, &kept);
  record.head = second.id;
  catalog.put(record, Sync::now, &second);
  EXPECT_EQ(catalog.referenced_layers().size(), 2);

  catalog.put({{.info = {.id = "s2", .name = "latest"}}}, second);
  EXPECT_EQ(catalog.referenced_layers(), second.layers);
  EXPECT_FALSE(catalog.find_source("s1"));
  catalog.remove_sandbox("i1");
  EXPECT_EQ(catalog.referenced_layers(), second.layers);
  catalog.remove_sources({"s2"});
  EXPECT_TRUE(catalog.referenced_layers().empty());
}

TEST_F(Catalogs, OnlyWhatEarlierReleasesWouldDropRaisesTheVersion) {
  const StoredSnapshot head = snapshot_of("a");
  const auto version = [&] { return Database(file).query("PRAGMA user_version").at(0).at(0); };
  LocalCatalog(file).put({{.info = {.id = "t1"}}}, head);
  EXPECT_EQ(version(), "1");
  LocalCatalog(file).put({{.info = {.id = "t1", .build = {"t1"}}}, {.info = {.id = "c1", .build = {"t1"}}}}, head);
  EXPECT_EQ(version(), "2");
  EXPECT_EQ(LocalCatalog(file).sources().size(), 1);
  EXPECT_EQ(LocalCatalog(file).sources(true).size(), 2);

  SandboxRecord record{.info = {.id = "i1", .options = {.outbound = OutboundRules::off()}}, .head = head.id};
  LocalCatalog(file).put(record, Sync::now);
  EXPECT_EQ(version(), "2");
  record.info.options.outbound.allow = {"example.test"};
  LocalCatalog(file).put(record, Sync::now);
  LocalCatalog(file).put({{.info = {.id = "t2", .build = {"t2"}}}}, head);
  EXPECT_EQ(version(), "3");
  EXPECT_EQ(LocalCatalog(file).sandboxes().at(0).info.options.outbound, record.info.options.outbound);
}

TEST_F(Catalogs, ADamagedRecordIsLeftOutAndKeepsItsLayers) {
  const StoredSnapshot head = snapshot_of("a");
  SandboxRecord record{.info = {.id = "i1"}, .head = head.id};
  LocalCatalog(file).put(record, Sync::now, &head);
  Database(file).script("UPDATE sandboxes SET record = replace(record, 'running', 'paused')");
  LocalCatalog catalog(file);
  EXPECT_TRUE(catalog.sandboxes().empty());
  EXPECT_EQ(catalog.referenced_layers(), head.layers);
}

TEST_F(Catalogs, ANewerFormatOrAnotherFileIsRefusedUntouched) {
  Database(file).script("PRAGMA user_version = 99");
  expect_fault(Fault::corrupt, "version 99", [&] { LocalCatalog{file}; });
  const std::string text(5000, 'x');
  replace_file(file, text);
  expect_fault(Fault::corrupt, "not a database", [&] { LocalCatalog{file}; });
  EXPECT_EQ(read_file(file), text);
}

// Stored records must open in every later release, so these are pinned.
TEST(Records, EachVersionReadsAndWritesAsItDid) {
  const std::string shape = R"("shape":{"cpus":2,"disk_mib":64,"memory_mib":256})";
  const std::string defaults = R"("defaults":{"environment":{"A":"b"},"folder":"/w","user":"u"})";
  const std::string sandbox =
      R"({"address":257,"info":{"access_token":"a","crashes":1,)" + defaults +
      R"(,"ends_at":2000,"id":"i1","options":{"auto_resume":true,"environment":{"C":"d"},"metadata":{"e":"f"},)"
      R"("on_timeout":"pause_without_memory","outbound":false,"pause_when_idle":3,"proxy_host_mask":"m",)"
      R"("public_traffic":false,"secure":false,"snapshot_every":4,"template_name":"n"},)" +
      shape +
      R"(,"started_at":1000,"template_id":"t1","timeout":5,"traffic_token":"t"},"machine":"m1","never_saved":true,"phase":"dozing","suspended_at":9})";
  EXPECT_EQ(encode_record(decode_sandbox(sandbox)), sandbox);
  const auto with_outbound = [&](const std::string& value) {
    return std::string(sandbox).replace(sandbox.find("false"), 5, value);
  };
  for (const char* on : {"null", "true"})
    EXPECT_EQ(decode_sandbox(with_outbound(on)).info.options.outbound, OutboundRules());
  const std::string with_rules = with_outbound(R"({"allow":["a.test"],"deny":["0.0.0.0/0"]})");  // version 3
  EXPECT_EQ(encode_record(decode_sandbox(with_rules)), with_rules);
  const std::string source = R"({"automatic":true,)" + defaults +
                             R"(,"image_digest":"d","image_layer":"l","info":{"created_at":7,"id":"t1","image":"i",)"
                             R"("name":"n","sandbox_id":"",)" +
                             shape + R"(},"requirements":"r"})";
  EXPECT_EQ(encode_record(decode_source(source)), source);
  std::string built = source;  // version 2
  built.insert(built.find(R"("defaults")"),
               R"("build":{"id":"u","name":"n","ready_command":"r","start_command":"s","template_id":"t",)"
               R"("variables":{"B":"c"}},)");
  EXPECT_EQ(encode_record(decode_source(built)), built);
}

}  // namespace
}  // namespace tercet::sandbox
