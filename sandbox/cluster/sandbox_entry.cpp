#include "cluster/sandbox_entry.h"

#include <sstream>

#include "common/error.h"

namespace tercet::sandbox {
namespace {

std::string counter_text(std::uint64_t counter) {
  const std::string digits = std::to_string(counter);
  return std::string(20 - digits.size(), '0') + digits;
}

}  // namespace

SandboxEntry SandboxEntry::decode(const Etcd::Entry& stored) {
  SandboxEntry entry;
  std::istringstream text(stored.value);
  if (!std::getline(text >> entry.epoch >> entry.generation >> entry.member >> entry.head >> std::ws, entry.record))
    throw Error(Fault::corrupt, "etcd's value for " + stored.key + " is damaged");
  return entry;
}

std::string SandboxEntry::encode() const {
  return counter_text(epoch) + ' ' + counter_text(generation) + ' ' + member + ' ' + head + ' ' + record;
}

SandboxRecord SandboxEntry::to_record() const {
  SandboxRecord whole = decode_sandbox(record);
  whole.head = head;
  whole.generation = static_cast<std::int64_t>(generation);
  whole.info.paused = whole.phase != Phase::running;
  whole.info.member = member == kNobody ? "" : member;
  return whole;
}

std::vector<Etcd::Condition> SandboxEntry::follows_stored(const std::string& id) const {
  return {{sandbox_key(id), Etcd::Condition::Test::value_above, counter_text(epoch)},
          {sandbox_key(id), Etcd::Condition::Test::value_below, counter_text(epoch) + ' ' + counter_text(generation)}};
}

}  // namespace tercet::sandbox
