#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "manager/records.h"
#include "remote/etcd.h"

namespace tercet::sandbox {

inline constexpr const char* kNobody = "nobody";  // in place of a member's id. It never has a lease
inline constexpr const char* kSandboxKeys = "sandboxes/";

inline std::string sandbox_key(const std::string& id) { return kSandboxKeys + id; }
inline std::string wards_of(const std::string& member) { return "wards/" + member + '/'; }  // an empty key for each

// A sandbox's value in etcd. It begins with its two counters, at a fixed width, so that etcd can compare them as text.
struct SandboxEntry {
  std::uint64_t epoch = 1;       // rises whenever it is taken or given up
  std::uint64_t generation = 0;  // rises with each attempt to commit, so one that arrives late changes nothing
  std::string member;
  std::string head;
  std::string record;

  static SandboxEntry decode(const Etcd::Entry& stored);      // Fault::corrupt
  static SandboxRecord record_in(const Etcd::Entry& stored);  // the same
  std::string encode() const;
  // That the stored entry has this one's epoch and an earlier generation.
  std::vector<Etcd::Condition> follows_stored(const std::string& id) const;
};

}  // namespace tercet::sandbox
