#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "net/outbound_rules.h"
#include "vm/shape.h"

namespace tercet::sandbox {

using WallTime = std::chrono::system_clock::time_point;
using Labels = std::map<std::string, std::string>;

enum class OnTimeout : std::uint8_t { kill, pause, pause_without_memory };

// What a sandbox is created with. Its forks inherit all of it.
struct SandboxOptions {
  std::string template_name = "base";  // a template, a snapshot, or an image
  Labels metadata;
  Labels environment;
  OnTimeout on_timeout = OnTimeout::kill;
  bool auto_resume = false;
  OutboundRules outbound;      // the operator may have switched all of it off
  bool secure = true;          // whether the data plane asks for the access token
  bool public_traffic = true;  // whether the proxy works without the traffic token
  std::string proxy_host_mask;
  std::chrono::seconds pause_when_idle{0};  // 0: never. The next request resumes it
  std::chrono::seconds snapshot_every{0};   // 0: never
};

// What commands start with, from the image.
struct ProcessDefaults {
  Labels environment;
  std::string user;  // as in an OCI image: "", "name", "uid", "name:group" or "uid:gid"
  std::string folder;
};

// The ids of the sandboxes, snapshots and template that something descends from, the nearest first.
using Ancestors = std::vector<std::string>;

inline Ancestors descend_from(const std::string& parent, Ancestors further) {
  constexpr std::size_t kMostAncestors = 16;
  further.insert(further.begin(), parent);
  further.resize(std::min(further.size(), kMostAncestors));
  return further;
}

struct SandboxInfo {
  std::string id;
  std::string template_id;
  SandboxOptions options;
  Shape shape;
  ProcessDefaults defaults;
  bool paused = false;
  std::chrono::seconds timeout{0};  // the last one set
  WallTime started_at;
  WallTime ends_at;
  std::string access_token;
  std::string traffic_token;
  int crashes = 0;     // how often it went back to its last snapshot
  std::string member;  // its owner in a fleet; no part of its record
  Ancestors ancestors;
};

// Which build made a template. All is empty for one that is only a booted image.
struct BuildMark {
  std::string template_id;
  std::string name;  // the template's, without a tag
  std::string id;    // a UUID
  std::string start_command;
  std::string ready_command;
  Labels variables;  // set through the SDK, which promises that only builds see them
};

// A snapshot that a user asked for, or a template. Either starts sandboxes by its id or its name.
struct SnapshotInfo {
  std::string id;
  std::string name;        // may be empty
  std::string sandbox_id;  // empty for a template
  std::string image;
  Shape shape;
  WallTime created_at;
  BuildMark build;
  Ancestors ancestors;

  const std::string& template_id() const { return build.template_id.empty() ? id : build.template_id; }
};

}  // namespace tercet::sandbox
