#include "cluster/depot.h"

#include <algorithm>
#include <future>
#include <thread>

#include "common/error.h"
#include "common/sha256.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kKeptManifestBytes = 128 * kMiB;
constexpr std::size_t kMostKnownObjects = 200'000;
constexpr std::chrono::seconds kPatienceWithCollector{30};

}  // namespace

void Depot::follow_collector() {
  std::unique_lock lock(mutex_);
  const Etcd::Condition stands = sentence_.stands();
  lock.unlock();
  const Etcd::Outcome outcome = etcd_.transact({stands}, {}, {Etcd::get(kSentenceKey)});
  if (outcome.held) return;
  Sentence latest = Sentence::decode(outcome.found.at(0));
  lock.lock();
  if (sentence_.revision != stands.revision) return;  // another thread was quicker
  const bool missed_one = latest.pass != sentence_.pass && latest.pass != sentence_.pass + 1;
  std::erase_if(present_, [&](const std::string& name) { return missed_one || latest.covers(name); });
  sentence_ = std::move(latest);
}

Etcd::Condition Depot::secure(const StoredSnapshot& snapshot, LayerStore& store) {
  const auto is_at_risk = [&](const std::string& name) { return !sentence_.done && sentence_.covers(name); };
  std::unique_lock lock(mutex_);
  for (const Deadline deadline = Clock::now() + kPatienceWithCollector;
       is_at_risk(snapshot.id) || std::ranges::any_of(snapshot.layers, is_at_risk); lock.lock()) {
    lock.unlock();
    if (Clock::now() > deadline)
      throw Error(Fault::unavailable, "an unused object with the same content is just being removed from S3");
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    follow_collector();
  }
  Etcd::Condition stands = sentence_.stands();
  std::set<std::string> unknown = snapshot.layers;
  std::erase_if(unknown, [&](const std::string& name) { return present_.contains(name); });
  const bool has_manifest = present_.contains(snapshot.id);
  lock.unlock();

  std::future<void> manifest;
  if (!has_manifest)
    manifest = std::async(std::launch::async, [&] { bucket_.put(kManifestObjects + snapshot.id, snapshot.manifest); });
  store.upload(unknown);
  if (manifest.valid()) manifest.get();

  lock.lock();
  keep_manifest(snapshot.id, snapshot.manifest);
  if (present_.size() > kMostKnownObjects) present_.clear();
  if (sentence_.revision == stands.revision) {
    present_.merge(unknown);
    present_.insert(snapshot.id);
  }
  return stands;
}

void Depot::keep_manifest(const std::string& id, const std::string& text) {
  if (const auto known = manifest_places_.find(id); known != manifest_places_.end()) {
    manifests_.splice(manifests_.begin(), manifests_, known->second);
    return;
  }
  manifest_places_[id] = manifests_.emplace(manifests_.begin(), id, text);
  for (manifest_bytes_ += text.size(); manifest_bytes_ > kKeptManifestBytes; manifests_.pop_back()) {
    manifest_bytes_ -= manifests_.back().second.size();
    manifest_places_.erase(manifests_.back().first);
  }
}

std::string Depot::manifest(const std::string& id) {
  std::unique_lock lock(mutex_);
  std::optional<std::string> text;
  if (const auto known = manifest_places_.find(id); known != manifest_places_.end()) {
    text = known->second->second;
  } else {
    lock.unlock();
    text = bucket_.get(kManifestObjects + id);
    if (!text) throw Error(Fault::corrupt, "manifest " + id + " is missing from the bucket");
    if (sha256_hex(*text) != id) throw Error(Fault::corrupt, "manifest " + id + " in the bucket fails its checksum");
    lock.lock();
  }
  keep_manifest(id, *text);
  return std::move(*text);
}

}  // namespace tercet::sandbox
