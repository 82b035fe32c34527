#include "cluster/collector.h"

#include <atomic>
#include <nlohmann/json.hpp>

#include "cluster/membership.h"
#include "cluster/sandbox_entry.h"
#include "cluster/source_table.h"
#include "common/error.h"
#include "common/sha256.h"
#include "manager/uploads.h"
#include "os/parallel.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::hours kLifeOfUploads{7 * 24};

std::string object_name(const std::string& key) { return key.substr(key.find('/') + 1); }

// Whatever else someone keeps in the bucket is left alone.
bool is_named_by_hash(const std::string& key) {
  const std::string name = object_name(key);
  return name.size() == 2 * kDigestBytes && name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace

std::set<std::string> Collector::referenced_objects() {
  std::map<std::string, std::string> referrers;
  etcd_.scan(kSandboxKeys,
             [&](const Etcd::Entry& entry) { referrers[SandboxEntry::decode(entry).head] += ' ' + entry.key; });
  etcd_.scan(kSourceKeys,
             [&](const Etcd::Entry& entry) { referrers[SourceTable::snapshot_in(entry)] += ' ' + entry.key; });
  std::erase_if(layers_of_, [&](const auto& known) { return !referrers.contains(known.first); });

  std::vector<std::string> unread;
  for (const auto& [manifest, referrer] : referrers)
    if (!layers_of_.contains(manifest)) unread.push_back(manifest);
  std::mutex adding;
  std::string lost;
  for_each_in_parallel(unread.size(), [&](std::size_t i) {
    const std::string text = bucket_.get(kManifestObjects + unread[i]).value_or("");
    if (sha256_hex(text) != unread[i]) {
      const std::scoped_lock lock(adding);
      lost += referrers.at(unread[i]);
      return;
    }
    std::vector<std::string> layers = Json::parse(text).at("layers");
    const std::scoped_lock lock(adding);
    layers_of_[unread[i]] = std::move(layers);
  });
  if (!lost.empty())
    throw Error(
        Fault::corrupt,
        "nothing is removed until these are restored or deleted, whose manifests are missing or damaged:" + lost);

  std::set<std::string> objects;
  for (const auto& [manifest, layers] : layers_of_) {
    objects.insert(kManifestObjects + manifest);
    for (const std::string& layer : layers) objects.insert(kLayerObjects + layer);
  }
  return objects;
}

bool Collector::pronounce(Sentence& sentence) {
  const Etcd::Outcome outcome =
      etcd_.transact({sentence.stands(), charter_.stands}, {Etcd::put(kSentenceKey, sentence.encode())});
  if (outcome.held) seen_revision_ = sentence.revision = outcome.revision;
  return outcome.held;
}

std::size_t Collector::execute(const std::vector<std::string>& objects, Sentence& sentence,
                               const std::function<bool()>& may_go_on) {
  if (!sentence.done || !may_go_on()) return 0;
  sentence = {.pass = sentence.pass + 1, .done = false, .author = member_, .revision = sentence.revision};
  for (const std::string& key : objects) sentence.marks.insert(Sentence::mark_of(object_name(key)));
  if (!pronounce(sentence)) return 0;

  const std::set<std::string> referenced = referenced_objects();
  std::atomic<std::size_t> removed = 0;
  for_each_in_parallel(objects.size(), [&](std::size_t i) {
    if (referenced.contains(objects[i]) || !may_go_on()) return;
    bucket_.remove(objects[i]);
    ++removed;
  });
  sentence.done = true;
  pronounce(sentence);
  return removed;
}

// A removal whose answer was lost gets a whole interval to arrive. Only its author knows when a sentence is served.
std::optional<Sentence> Collector::conclude() {
  Sentence sentence = Sentence::decode(etcd_.read(kSentenceKey));
  const bool is_at_work =
      !sentence.done && sentence.author != member_ && etcd_.read(Membership::lease_key(sentence.author));
  if (std::exchange(seen_revision_, is_at_work ? -1 : sentence.revision) != sentence.revision || is_at_work)
    return std::nullopt;
  return std::exchange(sentence.done, true) || pronounce(sentence) ? std::optional(sentence) : std::nullopt;
}

std::size_t Collector::pass(const std::function<bool()>& may_go_on) {
  std::optional<Sentence> latest = conclude();
  std::set<std::string> unreferenced;
  for (const char* kind : {kLayerObjects, kManifestObjects})
    bucket_.list(kind, [&](const Bucket::Object& object) {
      if (is_named_by_hash(object.key)) unreferenced.insert(object.key);
    });
  for (const std::string& key : referenced_objects()) unreferenced.erase(key);
  const std::set<std::string> earlier = std::exchange(suspects_, std::move(unreferenced));
  if (!latest) return 0;

  Sentence& sentence = *latest;
  std::size_t removed = 0;
  std::vector<std::string> batch;
  for (const std::string& key : earlier) {
    if (suspects_.erase(key) > 0) batch.push_back(key);
    if (batch.size() == Sentence::kMostMarks) removed += execute(std::exchange(batch, {}), sentence, may_go_on);
  }
  if (!batch.empty()) removed += execute(batch, sentence, may_go_on);

  bucket_.list(kUploadsInBucket, [&](const Bucket::Object& object) {
    if (is_named_by_hash(object.key) && object.modified < std::chrono::system_clock::now() - kLifeOfUploads)
      bucket_.remove(object.key);
  });
  return removed;
}

}  // namespace tercet::sandbox
