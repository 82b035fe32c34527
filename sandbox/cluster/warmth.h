#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "cluster/membership.h"

namespace tercet::sandbox {

// Which members have lately used a template or snapshot, and so probably hold its layers. Only a hint. Thread-safe.
class Warmth {
 public:
  Warmth(Etcd& etcd, Membership& membership) : etcd_(etcd), membership_(membership) {}

  void note(const std::string& name);
  std::set<std::string> members_with(const std::string& name);

 private:
  Etcd& etcd_;
  Membership& membership_;
  std::mutex mutex_;
  std::int64_t term_ = 0;
  std::deque<std::string> noted_;  // the least recently used first
  std::map<std::string, std::set<std::string>> heard_;
  Deadline heard_since_;
};

}  // namespace tercet::sandbox
