#include "guest/entries.h"

#include <dirent.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <memory>

#include "guest/refusal.h"
#include "guest/text.h"

namespace tercet::sandbox::agent {
namespace {

constexpr std::string_view kMetadataPrefix = "user.e2b.";

// For calls that give the size when they get no buffer.
template <class Call>
std::string read_sized(Call call) {
  std::string bytes(std::max<ssize_t>(call(nullptr, 0), 0), '\0');
  if (!bytes.empty()) bytes.resize(std::max<ssize_t>(call(bytes.data(), bytes.size()), 0));
  return bytes;
}

std::vector<std::string> metadata_attributes(const std::string& path) {
  const std::string list =
      read_sized([&](char* into, std::size_t size) { return listxattr(path.c_str(), into, size); });
  std::vector<std::string> names;
  for (std::string_view rest = list; !rest.empty();)
    if (const std::string_view name = take_until(rest, '\0'); name.starts_with(kMetadataPrefix))
      names.emplace_back(name);
  return names;
}

wire::Pairs read_metadata(const std::string& path) {
  wire::Pairs metadata;
  for (const std::string& name : metadata_attributes(path)) {
    const auto get = [&](char* into, std::size_t size) { return getxattr(path.c_str(), name.c_str(), into, size); };
    metadata.emplace_back(name.substr(kMetadataPrefix.size()), read_sized(get));
  }
  return metadata;
}

}  // namespace

bool is_folder(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

void require_folder(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) < 0) refuse_errno("find", path);
  if (!S_ISDIR(status.st_mode)) throw wire::Refusal(wire::Problem::invalid, "path is not a directory: " + path);
}

void make_folders(const std::string& path, const User& owner) {
  if (is_folder(path)) return;
  for (std::size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string folder = path.substr(0, end);
    if (is_folder(folder)) continue;
    if (mkdir(folder.c_str(), 0755) == 0) {
      if (chown(folder.c_str(), owner.uid, owner.gid) < 0) refuse_errno("hand over", folder);
    } else if (errno != EEXIST) {
      refuse_errno("create", folder);
    } else if (!is_folder(folder)) {
      throw wire::Refusal(wire::Problem::invalid, "path is a file: " + folder);
    }
  }
}

void write_to_file(int file, std::string_view bytes, const std::string& path) {
  while (!bytes.empty()) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count < 0) refuse_errno("write", path);
    bytes.remove_prefix(count);
  }
}

std::string join_path(const std::string& folder, std::string_view name) {
  std::string path = folder;
  if (!path.empty() && !path.ends_with('/') && !name.empty()) path += '/';
  return path.append(name);
}

std::vector<FolderItem> read_folder(const std::string& path) {
  std::vector<FolderItem> items;
  const std::unique_ptr<DIR, decltype([](DIR* open) { closedir(open); })> folder(opendir(path.c_str()));
  if (!folder) return items;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
  while (const dirent* item = readdir(folder.get())) {
    const std::string_view name = item->d_name;
    if (name == "." || name == "..") continue;
    struct stat status{};
    if (item->d_type == DT_UNKNOWN) lstat(join_path(path, name).c_str(), &status);
    items.push_back({std::string(name), item->d_type == DT_DIR || S_ISDIR(status.st_mode)});
  }
  std::ranges::sort(items, {}, &FolderItem::name);
  return items;
}

std::optional<wire::Entry> describe(const std::string& path, const Accounts& accounts) {
  struct stat status{};
  if (lstat(path.c_str(), &status) < 0) return std::nullopt;
  wire::Entry entry{.path = path,
                    .own_mode = status.st_mode,
                    .size = static_cast<std::uint64_t>(status.st_size),
                    .modified_s = status.st_mtim.tv_sec,
                    .modified_ns = static_cast<std::uint32_t>(status.st_mtim.tv_nsec),
                    .owner = accounts.user_name(status.st_uid),
                    .group = accounts.group_name(status.st_gid),
                    .metadata = read_metadata(path)};
  if (S_ISLNK(status.st_mode)) {
    std::error_code broken;
    entry.link_text = std::filesystem::read_symlink(path, broken);
    entry.link_target = std::filesystem::canonical(path, broken);
    if (broken) entry.link_target = entry.link_text;
    if (stat(path.c_str(), &status) < 0) status.st_mode = 0;
  }
  if (S_ISREG(status.st_mode)) entry.kind = wire::FileKind::file;
  if (S_ISDIR(status.st_mode)) entry.kind = wire::FileKind::folder;
  entry.permissions = status.st_mode & 0777;
  return entry;
}

void replace_metadata(int file, const std::string& path, const wire::Pairs& metadata) {
  for (const std::string& name : metadata_attributes(path)) fremovexattr(file, name.c_str());
  for (const auto& [key, value] : metadata) {
    const std::string name = std::string(kMetadataPrefix) + key;
    if (fsetxattr(file, name.c_str(), value.data(), value.size(), 0) < 0) refuse_errno("store metadata on", path);
  }
}

}  // namespace tercet::sandbox::agent
