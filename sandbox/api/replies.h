#pragma once

#include <map>
#include <string>
#include <vector>

#include "api/listing.h"
#include "manager/builder.h"
#include "manager/manager.h"

// The JSON bodies of the control plane's answers, as openapi.yaml describes them.
namespace tercet::sandbox {

// The SDKs switch features on by this version of E2B's guest agent.
inline constexpr const char* kReportedEnvdVersion = "0.6.4";

std::string sandbox_reply(const SandboxInfo& sandbox, const std::string& domain);
std::string sandbox_detail_reply(const SandboxInfo& sandbox, const std::string& domain, bool server_allows_outbound);
std::string sandbox_list_reply(const std::vector<SandboxInfo>& sandboxes);
std::string fork_reply(const ForkReport& report, const std::string& domain);
std::string snapshot_reply(const SnapshotInfo& snapshot);
std::string snapshot_list_reply(const std::vector<SnapshotInfo>& snapshots);
std::string template_reply(const TemplateGroup& group);
std::string template_list_reply(const std::vector<TemplateGroup>& groups);
std::string template_alias_reply(const std::string& template_id);
std::string opened_build_reply(const BuildReport& build);
std::string build_status_reply(const BuildReport& build);
std::string build_list_reply(const std::vector<BuildReport>& builds);
std::string upload_reply(bool is_present, const std::string& url);
std::string assigned_tags_reply(const BuildReport& build);
std::string tag_list_reply(const TemplateGroup& group);
std::string log_reply(const std::vector<LogLine>& lines, bool second_version);

const char* name_of(BuildState state);

struct UsageHistory {
  int cpus = 0;
  std::vector<UsageSample> samples;
};

// The samples from `start` to `end`, in seconds since 1970.
std::string usage_reply(const UsageHistory& history, std::int64_t start, std::int64_t end);
std::string latest_usage_reply(const std::map<std::string, UsageHistory>& histories);

// A template's build answers with lines of JSON: any progress, then the template or an error.
std::string build_progress_line(std::string_view progress);
std::string build_result_line(const SnapshotInfo& snapshot);
std::string build_error_line(const HttpError& error);

}  // namespace tercet::sandbox
