#include "cluster/member.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "common/json.h"
#include "common/sha256.h"
#include "os/tcp_socket.h"

namespace tercet::sandbox {
namespace {

constexpr std::array kMemberStates{"starting", "up", "draining", "stopping", "gone"};
constexpr double kWorthOfWarmLayers = 2;  // in running sandboxes for each CPU

}  // namespace

const char* name_of(MemberState state) { return kMemberStates.at(static_cast<std::size_t>(state)); }

Fd connect_to_member(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  return connect_by_name(address.substr(0, colon), address.substr(colon + 1), SOCK_STREAM,
                         Clock::now() + std::chrono::seconds(2));
}

std::string encode_member(const Member& member) {
  return dump_json({{"id", member.id},
                    {"name", member.name},
                    {"address", member.address},
                    {"fingerprint", member.fingerprint},
                    {"requirements", member.requirements},
                    {"shape", {member.shape.cpus, member.shape.memory_mib, member.shape.disk_mib}},
                    {"state", name_of(member.state)},
                    {"cpus", member.cpus},
                    {"running", member.running},
                    {"paused", member.paused},
                    {"memory_mib", member.memory_mib},
                    {"free_memory_mib", member.free_memory_mib},
                    {"has_room", member.has_room},
                    {"builds", member.builds},
                    {"trouble", member.trouble}});
}

Member decode_member(const std::string& text) {
  const Json fields = parse_json(text);
  const Json& shape = fields.at("shape");
  const auto state = std::ranges::find(kMemberStates, fields.at("state").get<std::string>()) - kMemberStates.begin();
  return {fields.at("id"),
          fields.at("name"),
          fields.at("address"),
          fields.at("fingerprint"),
          fields.at("requirements"),
          {shape.at(0), shape.at(1), shape.at(2)},
          state < std::ssize(kMemberStates) ? static_cast<MemberState>(state) : MemberState::starting,
          fields.at("cpus"),
          fields.at("running"),
          fields.at("paused"),
          fields.at("memory_mib"),
          fields.at("free_memory_mib"),
          fields.at("has_room"),
          fields.at("builds"),
          fields.at("trouble")};
}

std::vector<Member> rank_members(std::vector<Member> members, const std::set<std::string>& warm, std::uint64_t seed) {
  std::erase_if(members, [](const Member& member) { return member.state != MemberState::up; });
  std::mt19937_64 random(seed);
  std::map<std::string, std::pair<bool, double>> costs;
  for (const Member& member : members) {
    const double load = static_cast<double>(member.running) / std::max(member.cpus, 1);
    const double chance = std::uniform_real_distribution(0.0, 0.5)(random);
    costs[member.id] = {!member.has_room, load + chance + (warm.contains(member.id) ? 0 : kWorthOfWarmLayers)};
  }
  std::ranges::sort(members, {}, [&](const Member& member) { return costs.at(member.id); });
  return members;
}

const Member* member_for(const std::vector<Member>& members, const std::string& key, bool needs_room) {
  const Member* best = nullptr;
  std::pair<bool, std::string> highest;
  for (const Member& member : members) {
    if (member.state != MemberState::up) continue;
    std::pair score(needs_room && member.has_room, sha256(member.id + key));
    if (score <= highest) continue;
    highest = std::move(score);
    best = &member;
  }
  return best;
}

}  // namespace tercet::sandbox
