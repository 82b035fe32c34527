#pragma once

#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "cluster/sentence.h"
#include "remote/bucket.h"
#include "snapshot/snapshot.h"

namespace tercet::sandbox {

// Puts snapshots into the fleet's bucket, and gets their manifests back. Thread-safe.
class Depot {
 public:
  Depot(Etcd& etcd, Bucket& bucket) : etcd_(etcd), bucket_(bucket) {}

  // Returns once all of the snapshot is in the bucket, with the condition on which a commit may refer to it.
  Etcd::Condition secure(const StoredSnapshot& snapshot, LayerStore& store);
  void follow_collector();  // after that condition has failed, and now and then

  std::string manifest(const std::string& id);

 private:
  void keep_manifest(const std::string& id, const std::string& text);

  Etcd& etcd_;
  Bucket& bucket_;
  std::mutex mutex_;
  Sentence sentence_;
  std::set<std::string> present_;  // layers and manifests that are in the bucket for as long as the sentence stands
  std::list<std::pair<std::string, std::string>> manifests_;  // the most recently used first
  std::map<std::string, decltype(manifests_)::iterator> manifest_places_;
  std::size_t manifest_bytes_ = 0;
};

}  // namespace tercet::sandbox
