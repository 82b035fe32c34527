#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <nlohmann/json.hpp>

#include "api/envd/connect.h"

namespace tercet::sandbox::envd {
namespace {

// As Go prints a file's mode, which is what E2B's clients get.
std::string permissions_text(std::uint32_t mode) {
  std::string text;
  for (const auto& [present, letter] : {std::pair{S_ISDIR(mode), 'd'},
                                        {S_ISLNK(mode), 'L'},
                                        {S_ISBLK(mode) || S_ISCHR(mode), 'D'},
                                        {S_ISFIFO(mode), 'p'},
                                        {S_ISSOCK(mode), 'S'},
                                        {(mode & S_ISUID) != 0, 'u'},
                                        {(mode & S_ISGID) != 0, 'g'},
                                        {S_ISCHR(mode), 'c'},
                                        {(mode & S_ISVTX) != 0, 't'}})
    if (present) text += letter;
  if (text.empty()) text = "-";
  for (int bit = 0; bit < 9; ++bit) text += (mode & (0400U >> bit)) != 0 ? "rwx"[bit % 3] : '-';
  return text;
}

// A file's time can be anything, and one that a Timestamp cannot hold would spoil a whole listing.
std::string timestamp_text(std::int64_t seconds, std::uint32_t nanoseconds) {
  constexpr std::int64_t kYear1000 = -30'610'224'000;
  constexpr std::int64_t kEndOfYear9999 = 253'402'300'799;
  const std::time_t time = std::clamp(seconds, kYear1000, kEndOfYear9999);
  std::tm parts{};
  gmtime_r(&time, &parts);
  std::array<char, 32> text{};
  const std::size_t size = std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%S.", &parts);
  return std::string(text.data(), size) + std::to_string(1'000'000'000 + nanoseconds % 1'000'000'000).substr(1) + "Z";
}

Json entry_json(const wire::Entry& entry) {
  const char* type = entry.link_target ? "FILE_TYPE_SYMLINK" : "FILE_TYPE_UNSPECIFIED";
  if (entry.kind != wire::FileKind::other)
    type = entry.kind == wire::FileKind::file ? "FILE_TYPE_FILE" : "FILE_TYPE_DIRECTORY";
  Json json{{"name", base_name(entry.path)},
            {"type", type},
            {"path", entry.path},
            {"size", std::to_string(entry.size)},
            {"mode", entry.permissions},
            {"permissions", permissions_text(entry.own_mode)},
            {"owner", entry.owner},
            {"group", entry.group},
            {"modifiedTime", timestamp_text(entry.modified_s, entry.modified_ns)}};
  if (entry.link_target) {
    json["symlinkTarget"] = *entry.link_target;
    json["symlinkText"] = entry.link_text;
  }
  for (const auto& [key, value] : entry.metadata) json["metadata"][key] = value;
  return json;
}

Json change_json(const wire::Change& change) {
  constexpr std::array<const char*, 5> kTypes{"EVENT_TYPE_CREATE", "EVENT_TYPE_WRITE", "EVENT_TYPE_REMOVE",
                                              "EVENT_TYPE_RENAME", "EVENT_TYPE_CHMOD"};
  Json json{{"name", change.name}, {"type", kTypes.at(static_cast<std::size_t>(change.kind))}};
  if (change.entry) json["entry"] = entry_json(*change.entry);
  return json;
}

std::string path_in(const Fields& request) { return request.text("path").value_or(""); }

void answer_with_entry(Rpc& rpc, const wire::Request& request) {
  rpc.send(dump_json({{"entry", entry_json(rpc.ask<wire::Entry>(request))}}));
}

void stat_path(Rpc& rpc, const Fields& request) {
  answer_with_entry(rpc, wire::StatPath{rpc.authorized_caller(), path_in(request)});
}

void make_folder(Rpc& rpc, const Fields& request) {
  answer_with_entry(rpc, wire::MakeFolder{rpc.authorized_caller(), path_in(request)});
}

void move_path(Rpc& rpc, const Fields& request) {
  answer_with_entry(rpc, wire::MovePath{rpc.authorized_caller(), request.text("source").value_or(""),
                                        request.text("destination").value_or("")});
}

void remove_path(Rpc& rpc, const Fields& request) {
  rpc.ask<wire::Done>(wire::RemovePath{rpc.authorized_caller(), path_in(request)});
  rpc.send("{}");
}

void list_folder(Rpc& rpc, const Fields& request) {
  GuestCall call =
      rpc.call(wire::ListFolder{rpc.authorized_caller(), path_in(request), request.number("depth").value_or(1)});
  rpc.send_list("entries", [&] {
    const auto entry = rpc.next_item<wire::Entry>(call);
    return entry ? std::optional(dump_json(entry_json(*entry))) : std::nullopt;
  });
}

wire::WatchFolder watch_request(const Rpc& rpc, const Fields& request, const std::string& name) {
  return {rpc.authorized_caller(),
          path_in(request),
          request.flag("recursive").value_or(false),
          request.flag("include_entry").value_or(false),
          request.flag("allow_network_mounts").value_or(false),
          name};
}

void watch_folder(Rpc& rpc, const Fields& request) {
  GuestCall call = rpc.call(watch_request(rpc, request, ""));
  rpc.expect<wire::Done>(call);
  rpc.send(R"({"start":{}})");
  for (;;) {
    const auto change = GuestCall::as<wire::Change>(rpc.next_with_keepalive(call, R"({"keepalive":{}})"));
    rpc.send(dump_json({{"filesystem", change_json(change)}}));
  }
}

void create_watcher(Rpc& rpc, const Fields& request) {
  const std::string name = "w" + to_hex(random_bytes(10));
  rpc.ask<wire::Done>(watch_request(rpc, request, name));
  rpc.send(dump_json({{"watcherId", name}}));
}

void poll_watcher(Rpc& rpc, const Fields& request) {
  GuestCall call = rpc.call(wire::PollWatcher{request.text("watcher_id").value_or("")});
  rpc.send_list("events", [&] {
    const auto change = rpc.next_item<wire::Change>(call);
    return change ? std::optional(dump_json(change_json(*change))) : std::nullopt;
  });
}

void remove_watcher(Rpc& rpc, const Fields& request) {
  rpc.ask<wire::Done>(wire::RemoveWatcher{request.text("watcher_id").value_or("")});
  rpc.send("{}");
}

}  // namespace

std::span<const Rpc::Method> filesystem_methods() {
  static constexpr std::array<Rpc::Method, 9> kMethods{{
      {"/filesystem.Filesystem/Stat", false, stat_path},
      {"/filesystem.Filesystem/MakeDir", false, make_folder},
      {"/filesystem.Filesystem/Move", false, move_path},
      {"/filesystem.Filesystem/Remove", false, remove_path},
      {"/filesystem.Filesystem/ListDir", false, list_folder},
      {"/filesystem.Filesystem/WatchDir", true, watch_folder},
      {"/filesystem.Filesystem/CreateWatcher", false, create_watcher},
      {"/filesystem.Filesystem/GetWatcherEvents", false, poll_watcher},
      {"/filesystem.Filesystem/RemoveWatcher", false, remove_watcher},
  }};
  return kMethods;
}

}  // namespace tercet::sandbox::envd
