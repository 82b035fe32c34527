#include "api/listing.h"

#include <algorithm>

#include "common/encoding.h"

namespace tercet::sandbox {
namespace {

using ListPlace = std::pair<std::int64_t, std::string_view>;

ListPlace place_of(const SandboxInfo& sandbox) { return {sandbox.started_at.time_since_epoch().count(), sandbox.id}; }
ListPlace place_of(const SnapshotInfo& snapshot) {
  return {snapshot.created_at.time_since_epoch().count(), snapshot.id};
}
ListPlace place_of(const BuildReport& build) { return place_of(build.info); }

// Whether the parameter has the second of its two values.
bool chooses_second(const HttpRequest& request, const std::string& name, const char* usual, const char* other) {
  const std::string value = request.parameter(name).value_or(usual);
  if (value != usual && value != other) throw HttpError(400, name + " must be " + usual + " or " + other);
  return value == other;
}

template <class Item>
Page<Item> cut_page(std::vector<Item> items, const HttpRequest& request) {
  const bool ascending = chooses_second(request, "order", "desc", "asc");
  const auto precedes = [ascending](const ListPlace& a, const ListPlace& b) { return ascending ? a < b : b < a; };
  if (const std::string token = request.parameter("nextToken").value_or(""); !token.empty()) {
    const std::size_t dot = token.find('.');
    const auto time = parse_integer<std::int64_t>(token.substr(0, dot));
    if (!time || dot == std::string::npos) throw HttpError(400, "nextToken is not one that this server gave");
    const ListPlace last{*time, std::string_view(token).substr(dot + 1)};
    std::erase_if(items, [&](const Item& item) { return !precedes(last, place_of(item)); });
  }
  std::ranges::sort(items, precedes, [](const Item& item) { return place_of(item); });

  const auto limit = static_cast<std::size_t>(integer_parameter(request, "limit", 1, 10'000).value_or(100));
  if (items.size() <= limit) return {std::move(items), ""};
  items.resize(limit);
  const auto [time, id] = place_of(items.back());
  std::string token = std::to_string(time) + '.' + std::string(id);
  return {std::move(items), std::move(token)};
}

void keep_states(std::vector<SandboxInfo>& sandboxes, const HttpRequest& request) {
  bool running = false;
  bool paused = false;
  for (const auto& [name, value] : request.query) {
    if (name != "state") continue;
    for (const std::string_view state : split_text(value, ',')) {
      if (state != "running" && state != "paused") throw HttpError(400, "state must be running or paused");
      (state == "running" ? running : paused) = true;
    }
  }
  if (running != paused) std::erase_if(sandboxes, [&](const SandboxInfo& sandbox) { return sandbox.paused != paused; });
}

}  // namespace

std::optional<std::int64_t> integer_parameter(const HttpRequest& request, const char* name, std::int64_t least,
                                              std::int64_t most) {
  const auto text = request.parameter(name);
  if (!text) return std::nullopt;
  const auto value = parse_integer<std::int64_t>(*text);
  if (!value || *value < least || *value > most)
    throw HttpError(400, name + (" must be a whole number from " + std::to_string(least)) +
                             (most == INT64_MAX ? "" : " to " + std::to_string(most)));
  return value;
}

std::vector<SandboxInfo> filter_sandboxes(std::vector<SandboxInfo> sandboxes, const HttpRequest& request) {
  keep_states(sandboxes, request);
  // The SDKs escape each key and value, then make a query of them, then put that in the query.
  for (const HttpField& field : parse_query(request.parameter("metadata").value_or(""))) {
    const std::string key = percent_decode(field.first);
    const std::string value = percent_decode(field.second);
    std::erase_if(sandboxes, [&](const SandboxInfo& sandbox) {
      const auto found = sandbox.options.metadata.find(key);
      return found == sandbox.options.metadata.end() || found->second != value;
    });
  }
  if (const auto text = request.parameter("startedAfter")) {
    const auto time = parse_rfc3339(*text);
    if (!time) throw HttpError(400, "startedAfter must be a time such as 2026-01-31T12:00:00Z");
    std::erase_if(sandboxes, [time = *time](const SandboxInfo& sandbox) { return sandbox.started_at < time; });
  }
  if (const auto text = request.parameter("template")) {
    std::erase_if(sandboxes, [name = without_default_tag(*text)](const SandboxInfo& sandbox) {
      return sandbox.template_id != name && without_default_tag(sandbox.options.template_name) != name;
    });
  }
  return sandboxes;
}

std::vector<SnapshotInfo> filter_snapshots(std::vector<SnapshotInfo> snapshots, const HttpRequest& request) {
  const std::string sandbox = request.parameter("sandboxID").value_or("");
  const std::string name = request.parameter("name").value_or("");
  const std::string exact = without_default_tag(name);
  std::erase_if(snapshots, [&](const SnapshotInfo& snapshot) {
    const bool named =
        name.empty() || snapshot.id == exact || snapshot.name == exact || snapshot.name.starts_with(name + ':');
    return snapshot.sandbox_id.empty() || !named || (!sandbox.empty() && snapshot.sandbox_id != sandbox);
  });
  return snapshots;
}

Page<SandboxInfo> page_of(std::vector<SandboxInfo> sandboxes, const HttpRequest& request) {
  return cut_page(std::move(sandboxes), request);
}

Page<SnapshotInfo> page_of(std::vector<SnapshotInfo> snapshots, const HttpRequest& request) {
  return cut_page(std::move(snapshots), request);
}

Page<BuildReport> page_of(std::vector<BuildReport> builds, const HttpRequest& request) {
  return cut_page(std::move(builds), request);
}

std::string without_default_tag(std::string name) {
  if (name.ends_with(":default")) name.erase(name.rfind(':'));
  return name;
}

std::optional<SnapshotInfo> find_snapshot(const Manager& manager, const std::string& id_or_name) {
  std::optional<SnapshotInfo> exact = manager.find_snapshot(id_or_name);
  const std::string bare = without_default_tag(id_or_name);
  return exact || bare == id_or_name ? exact : manager.find_snapshot(bare);
}

std::vector<LogLine> select_log_lines(const std::string& console, WallTime start, const HttpRequest& request) {
  const bool backward = chooses_second(request, "direction", "forward", "backward");
  const auto cursor = integer_parameter(request, request.parameter("start") ? "start" : "cursor");
  const auto limit = static_cast<std::size_t>(integer_parameter(request, "limit").value_or(1000));
  const std::string search = request.parameter("search").value_or("");
  const std::string level = request.parameter("level").value_or("info");
  if (level == "warn" || level == "error") return {};  // every line is "info"

  std::vector<LogLine> lines;
  auto time = std::chrono::floor<std::chrono::milliseconds>(start);
  for (std::string_view text : split_text(console, '\n')) {
    if (text.ends_with('\r')) text.remove_suffix(1);
    if (text.empty()) continue;
    const std::int64_t place = time.time_since_epoch().count();
    const bool in_range = !cursor || (backward ? place <= *cursor : place >= *cursor);
    if (in_range && text.find(search) != std::string_view::npos) lines.push_back({time, std::string(text)});
    time += std::chrono::milliseconds(1);
  }
  if (backward) std::ranges::reverse(lines);
  lines.resize(std::min(lines.size(), limit));
  return lines;
}

}  // namespace tercet::sandbox
