#pragma once

#include <toml++/toml.h>

#include <optional>
#include <string>
#include <vector>

#include "loop/config.h"

namespace tercet::agent {

// Reads one table into typed values. A key that is absent leaves its value alone. Errors name the line and the key.
class TomlSection {
 public:
  TomlSection(const toml::table& table, std::string name, std::string origin, std::filesystem::path folder);

  void text(std::string_view key, std::string& value);
  void text(std::string_view key, std::optional<std::string>& value);
  void texts(std::string_view key, std::vector<std::string>& values);  // one string stands for a list of one
  void variables(std::string_view key, std::map<std::string, std::string>& values);
  void flag(std::string_view key, bool& value);
  void integer(std::string_view key, std::int64_t& value, std::int64_t least, std::int64_t most = 1'000'000'000'000);
  void number(std::string_view key, double& value, double least, double most);
  void seconds(std::string_view key, Milliseconds& value, double least = 0);
  void path(std::string_view key, std::filesystem::path& value);
  void url(std::string_view key, std::string& value);
  void variable_name(std::string_view key, std::string& value);
  void pattern(std::string_view key, std::string& value);
  void json(std::string_view key, std::string& value);  // a table

  const toml::node* find(std::string_view key);
  std::optional<TomlSection> section(std::string_view key);
  std::vector<TomlSection> sections(std::string_view key);  // [[key]], or a single [key]
  std::vector<std::string> keys() const;

  // Refuses a key that nothing asked for.
  void finish() const;
  [[noreturn]] void refuse(std::string_view key, const std::string& problem) const;

 private:
  TomlSection child(const toml::table& table, std::string_view key) const;

  const toml::table* table_;
  std::string name_;
  std::string origin_;
  std::filesystem::path folder_;
  std::vector<std::string> known_;
};

}  // namespace tercet::agent
