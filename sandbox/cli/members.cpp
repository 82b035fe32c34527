#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "cli/commands.h"
#include "cli/output.h"

namespace tercet::sandbox {
namespace {

Json find_member(Client& client, const std::string& name) {
  Json matches = Json::array();
  for (Json& member : client.control("GET", "/tercet/members")) {
    const std::string url = member.at("url");
    if (member.at("state") != "gone" &&
        (member.at("memberID") == name || member.at("name") == name || url == name || url.ends_with("://" + name)))
      matches.push_back(std::move(member));
  }
  if (matches.size() == 1) return matches.at(0);
  throw Error(Fault::invalid, (matches.empty() ? "no member is called " : "several members are called ") + name +
                                  ": give an id or a URL from `tercet sandbox members`");
}

}  // namespace

void drain_command(const DrainArguments& arguments, bool json) {
  Client client(Endpoint::from_environment());
  const std::string id = find_member(client, arguments.member).at("memberID");
  client.control(arguments.undo ? "DELETE" : "POST", "/tercet/members/" + id + "/drain");
  for (std::string said;; std::this_thread::sleep_for(std::chrono::milliseconds(500))) {
    const Json member = find_member(client, id);
    const int left = member.at("running").get<int>() + member.at("paused").get<int>();
    const int builds = member.at("builds");
    if (arguments.undo || arguments.no_wait || left + builds == 0) {
      print_line(json ? dump_json(member) : id);
      return;
    }
    if (member.at("state") == "up") throw Error(Fault::conflict, "someone has ended the drain");
    const Json members = client.control("GET", "/tercet/members");
    const bool has_heir = std::ranges::any_of(
        members, [](const Json& other) { return other.at("state") == "up" && other.value("trouble", "").empty(); });
    const std::string line = std::to_string(left) + " sandboxes and " + std::to_string(builds) + " builds are left" +
                             (has_heir ? "" : ", and no member is up and well");
    if (std::exchange(said, line) != line) std::cerr << line << '\n';
  }
}

}  // namespace tercet::sandbox
