#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "common/error.h"
#include "protocol/usage.h"

// Each stream carries one Request from the host, sometimes followed by raw bytes, and Replies from the guest. Any call
// may end with a Failure. Snapshots keep old agents alive, so kinds and fields are only ever added, at the end.
namespace tercet::sandbox::wire {

inline constexpr std::size_t kMaxMessageSize = std::size_t{4} << 20;
// For a command whose environment has no PATH.
inline constexpr const char* kDefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

using Pairs = std::vector<std::pair<std::string, std::string>>;

struct Caller {
  std::string user;    // "name", "uid", "name:group" or "uid:gid"; empty for root
  std::string folder;  // what an empty path means; if this is empty too, the user's home
  static auto fields(auto& self) { return std::tie(self.user, self.folder); }
};

struct Command {
  std::string program;
  std::vector<std::string> arguments;
  Pairs environment;
  std::optional<std::string> folder;
  static auto fields(auto& self) { return std::tie(self.program, self.arguments, self.environment, self.folder); }
};

struct TerminalSize {
  std::uint16_t columns = 0;
  std::uint16_t rows = 0;
  static auto fields(auto& self) { return std::tie(self.columns, self.rows); }
};

struct Selector {
  std::uint32_t pid = 0;
  std::optional<std::string> tag;  // if set, the pid is ignored
  static auto fields(auto& self) { return std::tie(self.pid, self.tag); }
};

// Requests, each with the replies that it gets.

struct StartProcess {  // Started, Output..., Ended
  Caller caller;
  Command command;
  Pairs base_environment;  // under the command's; a later pair wins
  std::optional<std::string> tag;
  std::optional<TerminalSize> terminal;
  bool input = false;
  std::uint64_t timeout_ms = 0;  // 0: none
  static auto fields(auto& self) {
    return std::tie(self.caller, self.command, self.base_environment, self.tag, self.terminal, self.input,
                    self.timeout_ms);
  }
};
struct ConnectProcess {  // Started, Output..., Ended
  Selector process;
  static auto fields(auto& self) { return std::tie(self.process); }
};
struct ListProcesses {};  // Running..., Done
struct SignalProcess {    // Done
  Selector process;
  std::uint8_t signal = 0;
  static auto fields(auto& self) { return std::tie(self.process, self.signal); }
};
struct ResizeTerminal {  // Done
  Selector process;
  TerminalSize size;
  static auto fields(auto& self) { return std::tie(self.process, self.size); }
};
struct FeedProcess {  // takes raw bytes to the stream's end; Done
  Selector process;
  bool terminal = false;
  static auto fields(auto& self) { return std::tie(self.process, self.terminal); }
};
struct CloseInput {  // Done
  Selector process;
  static auto fields(auto& self) { return std::tie(self.process); }
};

struct ReadFile {  // Entry, Output..., Done
  Caller caller;
  std::string path;
  std::int64_t offset = 0;  // from the end if negative
  static auto fields(auto& self) { return std::tie(self.caller, self.path, self.offset); }
};
struct WriteFile {  // takes raw bytes to the stream's end; Entry
  Caller caller;
  std::string path;
  Pairs metadata;
  std::optional<std::uint16_t> permissions;
  static auto fields(auto& self) { return std::tie(self.caller, self.path, self.metadata, self.permissions); }
};
struct StatPath {  // Entry
  Caller caller;
  std::string path;
  static auto fields(auto& self) { return std::tie(self.caller, self.path); }
};
struct ListFolder {  // Entry..., Done
  Caller caller;
  std::string path;
  std::uint32_t depth = 1;
  static auto fields(auto& self) { return std::tie(self.caller, self.path, self.depth); }
};
struct MakeFolder {  // Entry
  Caller caller;
  std::string path;
  static auto fields(auto& self) { return std::tie(self.caller, self.path); }
};
struct MovePath {  // Entry
  Caller caller;
  std::string source;
  std::string destination;
  static auto fields(auto& self) { return std::tie(self.caller, self.source, self.destination); }
};
struct RemovePath {  // Done
  Caller caller;
  std::string path;
  static auto fields(auto& self) { return std::tie(self.caller, self.path); }
};

struct WatchFolder {  // Done, and without a name Change... for as long as the stream lasts
  Caller caller;
  std::string path;
  bool recursive = false;
  bool with_entries = false;
  bool network_mounts = false;
  std::string name;  // under which the guest keeps changes for PollWatcher
  static auto fields(auto& self) {
    return std::tie(self.caller, self.path, self.recursive, self.with_entries, self.network_mounts, self.name);
  }
};
struct PollWatcher {  // Change..., Done
  std::string name;
  static auto fields(auto& self) { return std::tie(self.name); }
};
struct RemoveWatcher {  // Done
  std::string name;
  static auto fields(auto& self) { return std::tie(self.name); }
};

struct ReportUsage {};  // Usage
struct SyncDisk {};     // Done
struct Dial {           // Done, and then raw bytes both ways
  std::uint16_t port = 0;
  static auto fields(auto& self) { return std::tie(self.port); }
};

struct PlaceFiles {  // takes Placements to the stream's end, each followed by its contents; Done
  Caller caller;
  std::string owner;  // empty: each entry's own
  static auto fields(auto& self) { return std::tie(self.caller, self.owner); }
};
struct Placement {
  std::string path;
  std::uint32_t mode = 0;  // with the type: a file, a folder or a symbolic link
  std::uint64_t size = 0;
  std::int64_t modified_s = 0;
  std::string link;  // a symbolic link's text, or the path that a file is a hard link to
  std::uint32_t uid = 0;
  std::uint32_t gid = 0;
  bool renews = false;  // a folder that is there takes this owner and mode
  static auto fields(auto& self) {
    return std::tie(self.path, self.mode, self.size, self.modified_s, self.link, self.uid, self.gid, self.renews);
  }
};
struct PackFiles {  // Outputs that together are what another guest's PlaceFiles takes; Done
  std::string pattern;
  std::string destination;
  bool into_folder = false;
  std::optional<std::uint32_t> permissions;
  static auto fields(auto& self) {
    return std::tie(self.pattern, self.destination, self.into_folder, self.permissions);
  }
};
struct AddUser {  // Done, also if there is one of that name
  std::string name;
  bool with_sudo = false;
  static auto fields(auto& self) { return std::tie(self.name, self.with_sudo); }
};
struct KeepRunFolders {};  // Done

struct DiskRange {
  std::uint64_t start = 0;
  std::uint64_t length = 0;  // 0: there is none
  static auto fields(auto& self) { return std::tie(self.start, self.length); }
};
struct Drive {  // also an item of the list that a guest keeps on its disk, so a change needs a new version of that
  std::string path;
  std::string sub_path;
  DiskRange image;     // EROFS
  DiskRange writable;  // ext4
  static auto fields(auto& self) { return std::tie(self.path, self.sub_path, self.image, self.writable); }
};
struct AttachDrives {  // Done
  std::vector<Drive> drives;
  std::string owner;  // of the top folder of a writable one
  static auto fields(auto& self) { return std::tie(self.drives, self.owner); }
};
struct ShareFolder {  // Done. Makes it, and lets anyone change what it and the folders within hold
  std::string path;
  static auto fields(auto& self) { return std::tie(self.path); }
};

using Request = std::variant<StartProcess, ConnectProcess, ListProcesses, SignalProcess, ResizeTerminal, FeedProcess,
                             CloseInput, ReadFile, WriteFile, StatPath, ListFolder, MakeFolder, MovePath, RemovePath,
                             WatchFolder, PollWatcher, RemoveWatcher, ReportUsage, SyncDisk, Dial, PlaceFiles,
                             PackFiles, AddUser, KeepRunFolders, AttachDrives, ShareFolder>;

// Replies.

enum class Problem : std::uint8_t { invalid, not_found, exists, unknown_user, no_space, state, other };
enum class Source : std::uint8_t { out, error, terminal };
enum class FileKind : std::uint8_t { other, file, folder };
enum class ChangeKind : std::uint8_t { create, write, remove, rename, chmod };

constexpr Problem last_of(Problem /*any*/) { return Problem::other; }
constexpr Source last_of(Source /*any*/) { return Source::terminal; }
constexpr FileKind last_of(FileKind /*any*/) { return FileKind::folder; }
constexpr ChangeKind last_of(ChangeKind /*any*/) { return ChangeKind::chmod; }

struct Done {};
struct Failure {
  Problem problem = Problem::other;
  std::string message;
  static auto fields(auto& self) { return std::tie(self.problem, self.message); }
};
struct Output {
  Source source = Source::out;
  std::string bytes;
  static auto fields(auto& self) { return std::tie(self.source, self.bytes); }
};
struct Started {
  std::uint32_t pid = 0;
  static auto fields(auto& self) { return std::tie(self.pid); }
};
struct Ended {
  std::uint8_t code = 0;
  std::uint8_t signal = 0;  // 0 if it exited by itself
  bool timed_out = false;
  static auto fields(auto& self) { return std::tie(self.code, self.signal, self.timed_out); }
};
struct Running {
  std::uint32_t pid = 0;
  Command command;
  std::optional<std::string> tag;
  static auto fields(auto& self) { return std::tie(self.pid, self.command, self.tag); }
};
struct Entry {
  std::string path;
  FileKind kind = FileKind::other;  // of a link's target
  std::uint32_t permissions = 0;    // of a link's target
  std::uint32_t own_mode = 0;       // as lstat gives it
  std::uint64_t size = 0;
  std::int64_t modified_s = 0;
  std::uint32_t modified_ns = 0;
  std::string owner;
  std::string group;
  std::optional<std::string> link_target;  // resolved, unless the link is broken
  std::string link_text;
  Pairs metadata;
  static auto fields(auto& self) {
    return std::tie(self.path, self.kind, self.permissions, self.own_mode, self.size, self.modified_s, self.modified_ns,
                    self.owner, self.group, self.link_target, self.link_text, self.metadata);
  }
};
struct Change {
  ChangeKind kind = ChangeKind::create;
  std::string name;  // relative to the watched folder
  std::optional<Entry> entry;
  static auto fields(auto& self) { return std::tie(self.kind, self.name, self.entry); }
};
struct Usage : GuestUsage {
  static auto fields(auto& self) {
    return std::tie(self.cpu_busy, self.cpu_total, self.memory_used, self.memory_cached, self.memory_total,
                    self.disk_used, self.disk_total);
  }
};

using Reply = std::variant<Done, Failure, Output, Started, Ended, Running, Entry, Change, Usage>;

// A Failure as an exception: the agent throws it, and the host throws it again.
class Refusal : public Error {
 public:
  Refusal(Problem problem, const std::string& message);
  Problem problem() const { return problem_; }

 private:
  Problem problem_;
};

// On a stream, a message follows its 32-bit size.
inline constexpr std::size_t kSizePrefix = 4;
std::string pack_request(const Request& request);
std::string pack_reply(const Reply& reply);
std::string pack_placement(const Placement& placement);
// All of a packed Output but its bytes, which then need no copy.
std::string pack_output_header(Source source, std::size_t size);

// How many more bytes the message that begins with `start` needs, as far as is known. These throw Violation.
std::size_t missing_bytes(std::string_view start);
Request unpack_request(std::string_view message);
Reply unpack_reply(std::string_view message);
Placement unpack_placement(std::string_view message);

}  // namespace tercet::sandbox::wire
