#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "cluster/charter.h"
#include "cluster/sentence.h"

namespace tercet::sandbox {

// Removes from the bucket what no sandbox, snapshot or template refers to. For one thread.
//
// An object must be unreferenced in two passes in a row, which gives readers and uploads the time between. It is then
// sentenced in etcd, which stops new references, looked for once more, and removed. No step trusts a clock.
class Collector {
 public:
  Collector(Etcd& etcd, Bucket& bucket, const Charter& charter) : etcd_(etcd), bucket_(bucket), charter_(charter) {}

  // Returns how many objects it removed. `may_go_on` is asked before each.
  std::size_t pass(const std::function<bool()>& may_go_on);

 private:
  std::set<std::string> referenced_objects();
  bool pronounce(Sentence& sentence);
  std::size_t execute(const std::vector<std::string>& objects, Sentence& sentence,
                      const std::function<bool()>& may_go_on);

  Etcd& etcd_;
  Bucket& bucket_;
  const Charter& charter_;
  std::int64_t seen_revision_ = -1;
  std::set<std::string> suspects_;
  std::map<std::string, std::vector<std::string>> layers_of_;  // each referenced manifest
};

}  // namespace tercet::sandbox
