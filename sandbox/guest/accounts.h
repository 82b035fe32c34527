#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/messages.h"

namespace tercet::sandbox::agent {

struct User {
  std::string name;
  std::uint32_t uid = 0;
  std::uint32_t gid = 0;
  std::string home;
  std::vector<std::uint32_t> groups;  // with `gid`
};

// The image's /etc/passwd and /etc/group. A static program cannot ask the C library, which loads modules for that.
class Accounts {
 public:
  Accounts(std::string passwd, std::string group) : passwd_(std::move(passwd)), group_(std::move(group)) {}
  static Accounts read();  // a missing file is an empty one

  // Takes "name", "uid", "name:group" or "uid:gid". Root, and any number, needs no entry.
  User find(std::string_view who) const;
  // The number, if it has no name.
  std::string user_name(std::uint32_t uid) const;
  std::string group_name(std::uint32_t gid) const;

 private:
  std::string passwd_;
  std::string group_;
};

// An absolute path. An empty one is the caller's folder; one that is relative or begins with ~ is in the user's home.
std::string resolve_path(std::string_view path, const wire::Caller& caller, const User& user);
std::string normal_path(const std::string& path);  // without ".", ".." or a slash at its end

}  // namespace tercet::sandbox::agent
