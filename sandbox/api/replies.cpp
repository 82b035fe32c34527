#include "api/replies.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/json.h"

namespace tercet::sandbox {
namespace {

Json shape_fields(const Shape& shape) {
  return {{"cpuCount", shape.cpus},
          {"memoryMB", shape.memory_mib},
          {"diskSizeMB", shape.disk_mib},
          {"envdVersion", kReportedEnvdVersion}};
}

Json identity_fields(const SandboxInfo& sandbox) {
  Json fields = shape_fields(sandbox.shape);
  fields["sandboxID"] = sandbox.id;
  fields["templateID"] = sandbox.template_id;
  fields["alias"] = sandbox.options.template_name;
  fields["clientID"] = sandbox.member.empty() ? "tercet" : sandbox.member;
  return fields;
}

// The access token is sent even where it is not asked for, since a file URL finds its sandbox by the signature.
Json access_fields(const SandboxInfo& sandbox, const std::string& domain) {
  Json fields = identity_fields(sandbox);
  fields["domain"] = domain;
  fields["envdAccessToken"] = sandbox.access_token;
  fields["trafficAccessToken"] = sandbox.options.public_traffic ? Json() : Json(sandbox.traffic_token);
  return fields;
}

Json listed_fields(const SandboxInfo& sandbox) {
  Json fields = identity_fields(sandbox);
  fields["state"] = sandbox.paused ? "paused" : "running";
  fields["startedAt"] = rfc3339(sandbox.started_at);
  fields["endAt"] = rfc3339(sandbox.ends_at);
  fields["metadata"] = sandbox.options.metadata;
  fields["ancestors"] = sandbox.ancestors;
  fields["pausedRetentionSeconds"] = nullptr;
  fields["expiresAt"] = nullptr;
  return fields;
}

Json names_of(const SnapshotInfo& snapshot) {
  return snapshot.name.empty() ? Json::array() : Json::array({snapshot.name});
}

// As in E2B, a named snapshot goes by its name, which outlasts it when another takes its place.
Json snapshot_fields(const SnapshotInfo& snapshot) {
  Json names = names_of(snapshot);
  if (!names.empty() && snapshot.name.find(':') == std::string::npos) names[0] = snapshot.name + ":default";
  return {{"snapshotID", names.empty() ? Json(snapshot.id) : names[0]},
          {"names", names},
          {"id", snapshot.id},
          {"sandboxID", snapshot.sandbox_id},
          {"ancestors", snapshot.ancestors},
          {"createdAt", rfc3339(snapshot.created_at)}};
}

Json build_fields(const BuildReport& build) {
  Json fields = shape_fields(build.info.shape);
  fields["buildID"] = build.info.build.id;
  fields["status"] = name_of(build.state);
  fields["tags"] = build.tags;
  fields["createdAt"] = rfc3339(build.info.created_at);
  fields["updatedAt"] = rfc3339(build.updated_at);
  return fields;
}

Json template_fields(const TemplateGroup& group) {
  const SnapshotInfo snapshot = group.summary();
  const std::string& build = snapshot.build.id;
  Json fields = shape_fields(snapshot.shape);
  fields["templateID"] = snapshot.id;
  fields["buildID"] = build.empty() ? snapshot.id : build;
  if (!build.empty() && group.find(kDefaultTag) != nullptr)
    fields["defaultBuild"] = build_fields({snapshot, group.tags_of(build), BuildState::ready, snapshot.created_at});
  fields["aliases"] = fields["names"] = names_of(snapshot);
  fields["createdAt"] = fields["updatedAt"] = rfc3339(snapshot.created_at);
  fields["image"] = snapshot.image;
  fields["isDefault"] = snapshot.name == "base";
  fields["buildStatus"] = "ready";
  fields["buildCount"] = std::max<std::size_t>(group.builds().size(), 1);
  // The SDK requires these. The server has no teams, and does not count starts.
  fields["public"] = false;
  fields["createdBy"] = fields["lastSpawnedAt"] = nullptr;
  fields["spawnCount"] = 0;
  return fields;
}

// CPU use is the share of the time since the sample before, or since boot if the counters went back.
Json usage_fields(const UsageHistory& history, std::size_t index) {
  const auto& [time, usage] = history.samples[index];
  GuestUsage before = index > 0 ? history.samples[index - 1].usage : GuestUsage{};
  if (before.cpu_busy > usage.cpu_busy || before.cpu_total > usage.cpu_total) before = {};
  const auto busy = static_cast<double>(usage.cpu_busy - before.cpu_busy);
  const auto total = static_cast<double>(usage.cpu_total - before.cpu_total);
  return {{"timestamp", rfc3339(time)},     {"timestampUnix", std::chrono::system_clock::to_time_t(time)},
          {"cpuCount", history.cpus},       {"cpuUsedPct", total > 0 ? std::min(100.0, 100 * busy / total) : 0.0},
          {"memUsed", usage.memory_used},   {"memCache", usage.memory_cached},
          {"memTotal", usage.memory_total}, {"diskUsed", usage.disk_used},
          {"diskTotal", usage.disk_total}};
}

template <class Item>
std::string list_reply(const std::vector<Item>& items, Json (*fields)(const Item&)) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(fields(item));
  return dump_json(list);
}

}  // namespace

std::string sandbox_reply(const SandboxInfo& sandbox, const std::string& domain) {
  return dump_json(access_fields(sandbox, domain));
}

std::string sandbox_detail_reply(const SandboxInfo& sandbox, const std::string& domain, bool server_allows_outbound) {
  const SandboxOptions& options = sandbox.options;
  const OutboundRules outbound = server_allows_outbound ? options.outbound : OutboundRules::off();
  Json fields = listed_fields(sandbox);
  fields.update(access_fields(sandbox, domain));
  fields["allowInternetAccess"] = !OutboundPolicy(outbound).denies_by_default();
  fields["network"]["allowPublicTraffic"] = options.public_traffic;
  if (!outbound.allow.empty()) fields["network"]["allowOut"] = outbound.allow;
  if (!outbound.deny.empty()) fields["network"]["denyOut"] = outbound.deny;
  if (!options.proxy_host_mask.empty()) fields["network"]["maskRequestHost"] = options.proxy_host_mask;
  fields["lifecycle"]["onTimeout"] = options.on_timeout == OnTimeout::kill ? "kill" : "pause";
  fields["lifecycle"]["autoResume"] = options.auto_resume;
  fields["crashes"] = sandbox.crashes;
  return dump_json(fields);
}

std::string sandbox_list_reply(const std::vector<SandboxInfo>& sandboxes) {
  return list_reply(sandboxes, listed_fields);
}

std::string fork_reply(const ForkReport& report, const std::string& domain) {
  Json list = Json::array();
  for (const auto& outcome : report.forks) {
    Json& entry = list.emplace_back();
    if (const auto* sandbox = std::get_if<SandboxInfo>(&outcome))
      entry["sandbox"] = access_fields(*sandbox, domain);
    else
      entry["error"] = parse_json(error_json(as_http_error(std::get<Error>(outcome), 503)));
  }
  return dump_json(list);
}

std::string snapshot_reply(const SnapshotInfo& snapshot) { return dump_json(snapshot_fields(snapshot)); }

std::string snapshot_list_reply(const std::vector<SnapshotInfo>& snapshots) {
  return list_reply(snapshots, snapshot_fields);
}

std::string template_reply(const TemplateGroup& group) { return dump_json(template_fields(group)); }

std::string template_list_reply(const std::vector<TemplateGroup>& groups) {
  return list_reply(groups, template_fields);
}

std::string template_alias_reply(const std::string& template_id) {
  return dump_json({{"templateID", template_id}, {"public", false}});
}

const char* name_of(BuildState state) {
  return std::array{"waiting", "building", "ready", "error"}.at(static_cast<std::size_t>(state));
}

std::string opened_build_reply(const BuildReport& build) {
  const BuildMark& mark = build.info.build;
  Json fields{{"templateID", mark.template_id}, {"buildID", mark.id}, {"public", false}, {"tags", build.tags}};
  fields["aliases"] = fields["names"] = Json::array({mark.name});
  return dump_json(fields);
}

std::string build_status_reply(const BuildReport& build) {
  const BuildMark& mark = build.info.build;
  Json fields{{"templateID", mark.template_id}, {"buildID", mark.id}, {"status", name_of(build.state)}};
  fields["logs"] = fields["logEntries"] = Json::array();
  for (const auto& [time, step, text] : build.lines)
    fields["logEntries"].push_back(
        {{"timestamp", rfc3339(time)}, {"level", "info"}, {"step", step}, {"message", text}});
  if (build.state == BuildState::error)
    fields["reason"] = {{"message", build.failure.text}, {"step", build.failure.step}};
  return dump_json(fields);
}

std::string build_list_reply(const std::vector<BuildReport>& builds) { return list_reply(builds, build_fields); }

std::string upload_reply(bool is_present, const std::string& url) {
  return dump_json({{"present", is_present}, {"url", url}});
}

std::string assigned_tags_reply(const BuildReport& build) {
  return dump_json({{"buildID", build.info.build.id}, {"tags", build.tags}});
}

std::string tag_list_reply(const TemplateGroup& group) {
  Json list = Json::array();
  for (const SnapshotInfo& entry : group.entries) {
    if (!entry.build.id.empty() && tag_of(entry) != entry.build.id)
      list.push_back({{"tag", tag_of(entry)}, {"buildID", entry.build.id}, {"createdAt", rfc3339(entry.created_at)}});
  }
  return dump_json(list);
}

std::string log_reply(const std::vector<LogLine>& lines, bool second_version) {
  Json plain = Json::array();
  Json entries = Json::array();
  for (const auto& [time, text] : lines) {
    plain.push_back({{"timestamp", rfc3339(time)}, {"line", text}});
    entries.push_back({{"timestamp", rfc3339(time)}, {"message", text}, {"level", "info"}, {"fields", Json::object()}});
  }
  return dump_json(second_version ? Json{{"logs", entries}} : Json{{"logs", plain}, {"logEntries", entries}});
}

std::string usage_reply(const UsageHistory& history, std::int64_t start, std::int64_t end) {
  Json list = Json::array();
  for (std::size_t index = 0; index < history.samples.size(); ++index) {
    const std::int64_t time = std::chrono::system_clock::to_time_t(history.samples[index].at);
    if (time >= start && time <= end) list.push_back(usage_fields(history, index));
  }
  return dump_json(list);
}

std::string latest_usage_reply(const std::map<std::string, UsageHistory>& histories) {
  Json latest = Json::object();
  for (const auto& [id, history] : histories) {
    if (!history.samples.empty()) latest[id] = usage_fields(history, history.samples.size() - 1);
  }
  return dump_json({{"sandboxes", latest}});
}

std::string build_progress_line(std::string_view progress) { return dump_json({{"progress", progress}}) + '\n'; }

std::string build_result_line(const SnapshotInfo& snapshot) {
  return dump_json({{"template", template_fields({{snapshot}})}}) + '\n';
}

std::string build_error_line(const HttpError& error) {
  return dump_json({{"error", parse_json(error_json(error))}}) + '\n';
}

}  // namespace tercet::sandbox
