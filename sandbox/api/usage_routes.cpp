#include "api/usage_routes.h"

#include <nlohmann/json.hpp>

#include "api/replies.h"
#include "common/encoding.h"
#include "common/json.h"

namespace tercet::sandbox {
namespace {

UsageHistory usage_history(Manager& manager, const std::string& id) {
  return {manager.get(id).shape.cpus, manager.usage(id)};
}

}  // namespace

Reply get_sandbox_usage(const ControlCall& call) {
  const std::int64_t start = integer_parameter(call.request, "start").value_or(0);
  const std::int64_t end = integer_parameter(call.request, "end").value_or(INT64_MAX);
  return {200, usage_reply(usage_history(call.manager, call.id), start, end)};
}

Reply get_latest_usage(const ControlCall& call) {
  std::map<std::string, UsageHistory> histories;
  std::map<std::string, std::pair<Member, std::string>> elsewhere;  // each member's ids
  for (const auto& [name, value] : call.request.query) {
    if (name != "sandbox_ids") continue;
    for (const std::string_view piece : split_text(value, ',')) {
      const std::string id(piece);
      try {
        const Whereabouts where = call.fleet != nullptr ? call.fleet->locate(id, false, false) : Whereabouts();
        if (where.kind == Whereabouts::Kind::here) histories.emplace(id, usage_history(call.manager, id));
        if (where.kind == Whereabouts::Kind::owner)
          elsewhere.try_emplace(where.member.id, where.member, "").first->second.second += ',' + id;
      } catch (const Error& error) {
        if (error.fault() != Fault::not_found) throw;
      }
    }
  }
  Json latest = parse_json(latest_usage_reply(histories));
  for (const auto& [id, share] : elsewhere) {
    Reply theirs = call.forwarding->ask(share.first, call.request.path + "?sandbox_ids=" + share.second.substr(1));
    if (theirs.status != 200) return theirs;
    latest.update(parse_json(theirs.json), true);
  }
  return {200, dump_json(latest)};
}

}  // namespace tercet::sandbox
