#include "cluster/sandbox_entry.h"

#include <sstream>

#include "common/error.h"

namespace tercet::sandbox {
namespace {

std::string counter_text(std::uint64_t counter) {
  const std::string digits = std::to_string(counter);
  return std::string(20 - digits.size(), '0') + digits;
}

Error damaged_entry(const Etcd::Entry& stored) {
  return {Fault::corrupt, "etcd's value for " + stored.key + " is damaged. Restore it, or kill the sandbox"};
}

}  // namespace

SandboxEntry SandboxEntry::decode(const Etcd::Entry& stored) {
  SandboxEntry entry;
  std::istringstream text(stored.value);
  if (!std::getline(text >> entry.epoch >> entry.generation >> entry.member >> entry.head >> std::ws, entry.record))
    throw damaged_entry(stored);
  return entry;
}

std::string SandboxEntry::encode() const {
  return counter_text(epoch) + ' ' + counter_text(generation) + ' ' + member + ' ' + head + ' ' + record;
}

SandboxRecord SandboxEntry::record_in(const Etcd::Entry& stored) try {
  const SandboxEntry entry = decode(stored);
  SandboxRecord whole = decode_sandbox(entry.record);
  whole.head = entry.head;
  whole.generation = static_cast<std::int64_t>(entry.generation);
  whole.info.paused = whole.phase != Phase::running;
  whole.info.member = entry.member == kNobody ? "" : entry.member;
  return whole;
} catch (const std::exception&) {
  throw damaged_entry(stored);
}

std::vector<Etcd::Condition> SandboxEntry::follows_stored(const std::string& id) const {
  return {{sandbox_key(id), Etcd::Condition::Test::value_above, counter_text(epoch)},
          {sandbox_key(id), Etcd::Condition::Test::value_below, counter_text(epoch) + ' ' + counter_text(generation)}};
}

}  // namespace tercet::sandbox
