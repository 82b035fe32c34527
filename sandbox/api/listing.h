#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/http.h"
#include "manager/builder.h"
#include "manager/manager.h"

// Which sandboxes, snapshots and log lines a query asks for, and in what order.
namespace tercet::sandbox {

template <class Item>
struct Page {
  std::vector<Item> items;
  std::string next_token;  // empty on the last page

  HttpHeaders headers() const { return next_token.empty() ? HttpHeaders{} : HttpHeaders{{"X-Next-Token", next_token}}; }
};

// HttpError 400 if it is there and is not a whole number in the range.
std::optional<std::int64_t> integer_parameter(const HttpRequest& request, const char* name, std::int64_t least = 0,
                                              std::int64_t most = INT64_MAX);

std::vector<SandboxInfo> filter_sandboxes(std::vector<SandboxInfo> sandboxes, const HttpRequest& request);
std::vector<SnapshotInfo> filter_snapshots(std::vector<SnapshotInfo> snapshots, const HttpRequest& request);

// Newest first, unless order=asc. A token names a place in time, so removals between pages skip nothing.
Page<SandboxInfo> page_of(std::vector<SandboxInfo> sandboxes, const HttpRequest& request);
Page<SnapshotInfo> page_of(std::vector<SnapshotInfo> snapshots, const HttpRequest& request);
Page<BuildReport> page_of(std::vector<BuildReport> builds, const HttpRequest& request);

// E2B calls NAME and NAME:default the same thing.
std::string without_default_tag(std::string name);
std::optional<SnapshotInfo> find_snapshot(const Manager& manager, const std::string& id_or_name);

struct LogLine {
  WallTime at;
  std::string text;
};

// A console has no clock, so line N is dated N milliseconds after the start: enough to page by.
std::vector<LogLine> select_log_lines(const std::string& console, WallTime start, const HttpRequest& request);

}  // namespace tercet::sandbox
