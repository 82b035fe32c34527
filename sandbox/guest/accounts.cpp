#include "guest/accounts.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "common/fd.h"
#include "guest/text.h"

namespace tercet::sandbox::agent {
namespace {

// Both tables begin with a name, a password and a number.
struct AccountRow {
  std::string_view name;
  std::uint32_t id;
  std::string_view rest;
};

template <class Test>
std::optional<AccountRow> find_row(std::string_view table, Test matches) {
  while (!table.empty()) {
    std::string_view line = take_line(table);
    const std::string_view name = take_until(line, ':');
    take_until(line, ':');
    const auto id = parse_integer(take_until(line, ':'));
    if (id && matches(AccountRow{name, *id, line})) return AccountRow{name, *id, line};
  }
  return std::nullopt;
}

std::optional<AccountRow> find_id(std::string_view table, std::optional<std::uint32_t> id) {
  return find_row(table, [&](const AccountRow& row) { return row.id == id; });
}

std::optional<AccountRow> find_account(std::string_view table, std::string_view who) {
  if (const auto row = find_row(table, [&](const AccountRow& each) { return each.name == who; })) return row;
  const auto id = who == "root" ? 0 : parse_integer(who);
  if (const auto row = find_id(table, id)) return row;
  // To the kernel the highest number means "leave it as it is", which would be root.
  if (!id || *id == UINT32_MAX) return std::nullopt;
  return AccountRow{*id == 0 ? "root" : who, *id, {}};
}

std::string name_in(std::string_view table, std::uint32_t id) {
  if (const auto row = find_id(table, id)) return std::string(row->name);
  return id == 0 ? "root" : std::to_string(id);
}

std::string read_table(const char* path) {
  constexpr off_t kMaxTableSize = off_t{16} << 20;
  struct stat status{};
  const bool usable = stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_size <= kMaxTableSize;
  return usable ? read_file(path) : "";
}

}  // namespace

Accounts Accounts::read() { return {read_table("/etc/passwd"), read_table("/etc/group")}; }

User Accounts::find(std::string_view who) const {
  const std::string_view name = take_until(who, ':');
  const auto row = find_account(passwd_, name.empty() ? "root" : name);
  if (!row) throw wire::Refusal(wire::Problem::unknown_user, "invalid username: '" + std::string(name) + "'");

  std::string_view rest = row->rest;
  User user{std::string(row->name), row->id, parse_integer(take_until(rest, ':')).value_or(0)};
  take_until(rest, ':');
  user.home = take_until(rest, ':');
  if (!user.home.starts_with('/')) user.home = "/";

  if (!who.empty()) {
    const auto group = find_account(group_, who);
    if (!group) throw wire::Refusal(wire::Problem::unknown_user, "invalid group: '" + std::string(who) + "'");
    user.gid = group->id;
  }
  user.groups = {user.gid};
  // As in a container, naming a group leaves out the user's others.
  find_row(who.empty() ? std::string_view(group_) : "", [&](AccountRow group) {
    while (!group.rest.empty())
      if (take_until(group.rest, ',') == user.name && group.id != user.gid) user.groups.push_back(group.id);
    return false;
  });
  return user;
}

std::string Accounts::user_name(std::uint32_t uid) const { return name_in(passwd_, uid); }
std::string Accounts::group_name(std::uint32_t gid) const { return name_in(group_, gid); }

std::string resolve_path(std::string_view path, const wire::Caller& caller, const User& user) {
  if (path.empty()) path = caller.folder;
  if (path.find('\0') != std::string_view::npos) throw wire::Refusal(wire::Problem::invalid, "a path has a NUL byte");
  if (path.starts_with('/')) return std::string(path);
  if (path == "~" || path.starts_with("~/"))
    path.remove_prefix(1);
  else if (path.starts_with('~'))
    throw wire::Refusal(wire::Problem::invalid, "cannot expand another user's home in '" + std::string(path) + "'");
  return normal_path(user.home + "/" + std::string(path));
}

std::string normal_path(const std::string& path) {
  std::string whole = std::filesystem::path(path).lexically_normal();
  while (whole.size() > 1 && whole.ends_with('/')) whole.pop_back();
  return whole;
}

}  // namespace tercet::sandbox::agent
