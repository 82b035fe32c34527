#include "api/member_routes.h"

#include <nlohmann/json.hpp>

#include "common/json.h"

namespace tercet::sandbox {

Reply report_readiness(const ControlCall& call) {
  if (call.fleet != nullptr) call.fleet->require_readiness();
  return {};
}

Reply list_members(const ControlCall& call) {
  std::vector<Member> members;
  if (call.fleet != nullptr) {
    members = call.fleet->members(true);
  } else {
    members.push_back(describe_server(call.manager));
    members[0].id = "tercet";
  }
  Json list = Json::array();
  for (const Member& member : members) {
    const std::string asked = (call.request.encrypted ? "https://" : "http://") + call.request.headers.get("Host");
    list.push_back({{"memberID", member.id},
                    {"name", member.name},
                    {"url", call.fleet != nullptr ? member.url() : asked},
                    {"state", name_of(member.state)},
                    {"running", member.running},
                    {"paused", member.paused},
                    {"builds", member.builds},
                    {"trouble", member.trouble},
                    {"memoryMB", member.memory_mib},
                    {"freeMemoryMB", member.free_memory_mib},
                    {"cpuCount", member.cpus},
                    {"self", call.fleet == nullptr || member.id == call.fleet->id()}});
  }
  return {200, dump_json(list)};
}

Reply drain_member(const ControlCall& call) {
  if (call.fleet == nullptr) throw HttpError(409, "this server is no member of a fleet");
  if (call.item != call.fleet->id()) throw HttpError(404, "member " + call.item + " was not found");
  call.fleet->set_draining(call.request.method != "DELETE");
  return {};
}

}  // namespace tercet::sandbox
