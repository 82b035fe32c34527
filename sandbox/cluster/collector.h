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
  Collector(Etcd& etcd, Bucket& bucket, const Charter& charter, std::string member)
      : etcd_(etcd), bucket_(bucket), charter_(charter), member_(std::move(member)) {}

  // Returns how many objects it removed. `may_go_on` is asked before a sentence, and before each removal.
  std::size_t pass(const std::function<bool()>& may_go_on);
  // In place of a pass, on a member that is not the collector. Lifts a sentence that nobody works on any more, and
  // returns the latest if a new one may follow it.
  std::optional<Sentence> conclude();

 private:
  std::set<std::string> referenced_objects();
  bool pronounce(Sentence& sentence);
  std::size_t execute(const std::vector<std::string>& objects, Sentence& sentence,
                      const std::function<bool()>& may_go_on);

  Etcd& etcd_;
  Bucket& bucket_;
  const Charter& charter_;
  std::string member_;
  std::int64_t seen_revision_ = -1;
  std::set<std::string> suspects_;
  std::map<std::string, std::vector<std::string>> layers_of_;  // each referenced manifest
};

}  // namespace tercet::sandbox
