#include "cluster/warmth.h"

#include <spdlog/spdlog.h>

#include "common/error.h"
#include "common/sha256.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMostWarmNames = 1024;
constexpr std::chrono::seconds kLifeOfHearsay{1};

std::string warm_prefix(const std::string& name) { return "warm/" + sha256_hex(name).substr(0, 16) + '/'; }

}  // namespace

void Warmth::note(const std::string& name) try {
  const std::string key = warm_prefix(name) + membership_.id();
  std::vector operations{Etcd::put(key, "", membership_.lease_id())};
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(term_, membership_.term()) != membership_.term()) noted_.clear();  // they went with the lease
    const bool is_known = std::erase(noted_, key) > 0;
    noted_.push_back(key);
    if (is_known) return;
    heard_.erase(name);
    if (noted_.size() > kMostWarmNames) {
      operations.push_back(Etcd::erase(noted_.front()));
      noted_.pop_front();
    }
  }
  etcd_.transact({}, operations);
} catch (const Error& error) {
  spdlog::warn("cannot tell the fleet where the layers of {} are: {}", name, error.what());
}

std::set<std::string> Warmth::members_with(const std::string& name) {
  std::unique_lock lock(mutex_);
  if (Clock::now() - heard_since_ > kLifeOfHearsay) {
    heard_.clear();
    heard_since_ = Clock::now();
  }
  if (const auto known = heard_.find(name); known != heard_.end()) return known->second;
  lock.unlock();
  const std::vector<std::string> ids = etcd_.names_under(warm_prefix(name));
  lock.lock();
  return heard_[name] = {ids.begin(), ids.end()};
}

}  // namespace tercet::sandbox
