#include "loop/toml_section.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "common/encoding.h"
#include "common/error.h"
#include "link/boundary.h"
#include "loop/pattern.h"
#include "loop/wording.h"

namespace tercet::agent {

TomlSection::TomlSection(const toml::table& table, std::string name, std::string origin, std::filesystem::path folder)
    : table_(&table), name_(std::move(name)), origin_(std::move(origin)), folder_(std::move(folder)) {}

const toml::node* TomlSection::find(std::string_view key) {
  if (std::ranges::find(known_, key) == known_.end()) known_.emplace_back(key);
  return table_->get(key);
}

void TomlSection::refuse(std::string_view key, const std::string& problem) const {
  const toml::node* node = table_->get(key);
  const auto line = (node != nullptr ? node : table_)->source().begin.line;
  throw Error(Fault::invalid, origin_ + (line > 0 ? ":" + std::to_string(line) : "") + ": " +
                                  (name_.empty() ? "" : name_ + ".") + std::string(key) + " " + problem);
}

void TomlSection::finish() const {
  for (const std::string& key : keys()) {
    if (std::ranges::find(known_, key) == known_.end()) refuse(key, "is not a setting; here are " + joined(known_));
  }
}

std::vector<std::string> TomlSection::keys() const {
  std::vector<std::string> names;
  for (const auto& [key, value] : *table_) names.emplace_back(key.str());
  return names;
}

void TomlSection::text(std::string_view key, std::optional<std::string>& value) {
  const toml::node* node = find(key);
  if (node == nullptr) return;
  if (!node->is_string()) refuse(key, "must be a string in quotes");
  value = node->as_string()->get();
}

void TomlSection::text(std::string_view key, std::string& value) {
  std::optional<std::string> found;
  text(key, found);
  if (found) value = *found;
}

void TomlSection::texts(std::string_view key, std::vector<std::string>& values) {
  const toml::node* node = find(key);
  if (node == nullptr) return;
  const auto add = [&](const toml::node& item) {
    if (!item.is_string()) refuse(key, "must be a list of strings in quotes");
    values.push_back(item.as_string()->get());
  };
  if (!node->is_array()) {
    add(*node);
    return;
  }
  for (const toml::node& item : *node->as_array()) add(item);
}

void TomlSection::variables(std::string_view key, std::map<std::string, std::string>& values) {
  if (auto table = section(key)) {
    for (const std::string& name : table->keys()) table->text(name, values[name]);
  }
}

void TomlSection::flag(std::string_view key, bool& value) {
  const toml::node* node = find(key);
  if (node == nullptr) return;
  if (!node->is_boolean()) refuse(key, "must be true or false, without quotes");
  value = node->as_boolean()->get();
}

void TomlSection::integer(std::string_view key, std::int64_t& value, std::int64_t least, std::int64_t most) {
  const toml::node* node = find(key);
  if (node == nullptr) return;
  const auto found = node->is_number() ? node->value<std::int64_t>() : std::nullopt;
  if (!found || *found < least || *found > most) {
    refuse(key, "must be a whole number from " + std::to_string(least) + " to " + std::to_string(most));
  }
  value = *found;
}

void TomlSection::number(std::string_view key, double& value, double least, double most) {
  const toml::node* node = find(key);
  if (node == nullptr) return;
  const double found = node->is_number() ? node->value_or(std::nan("")) : std::nan("");
  if (std::isnan(found) || found < least || found > most) {
    std::ostringstream range;
    range.precision(10);
    range << "must be a number from " << least << " to " << most;
    refuse(key, range.str());
  }
  value = found;
}

void TomlSection::seconds(std::string_view key, Milliseconds& value, double least) {
  constexpr double kYear = 365 * 24 * 3600;
  const toml::node* node = find(key);
  if (node == nullptr) return;
  if (!node->is_number()) refuse(key, "must be a number of seconds, without quotes or a unit");
  double found = 0;
  number(key, found, least, kYear);
  value = Milliseconds(std::llround(found * 1000));
}

void TomlSection::path(std::string_view key, std::filesystem::path& value) {
  std::optional<std::string> found;
  text(key, found);
  if (!found) return;
  if (found->empty()) refuse(key, "is empty");
  const char* home = secure_getenv("HOME");
  if (home != nullptr && found->starts_with("~/")) found->replace(0, 1, home);
  value = (folder_ / *found).lexically_normal();
}

void TomlSection::url(std::string_view key, std::string& value) {
  if (find(key) == nullptr) return;
  text(key, value);
  value = std::string(trim_space(value));
  try {
    const Url parsed(value);
  } catch (const Error& error) {
    refuse(key, std::string("is wrong: ") + error.what());
  }
}

void TomlSection::variable_name(std::string_view key, std::string& value) {
  text(key, value);
  static const Pattern name("^(?:[A-Za-z_][A-Za-z0-9_]*)?$");
  if (!name.search(value)) refuse(key, "must be the name of an environment variable, not its value");
}

void TomlSection::pattern(std::string_view key, std::string& value) {
  text(key, value);
  try {
    const Pattern compiled(value);
  } catch (const Error& error) {
    refuse(key, error.what());
  }
}

void TomlSection::json(std::string_view key, std::string& value) {
  const toml::node* node = find(key);
  if (node == nullptr) return;
  if (!node->is_table()) refuse(key, "must be a table, such as { path = \"a.txt\" }");
  std::ostringstream written;
  written << toml::json_formatter(*node);
  value = written.str();
}

TomlSection TomlSection::child(const toml::table& table, std::string_view key) const {
  return {table, (name_.empty() ? "" : name_ + ".") + std::string(key), origin_, folder_};
}

std::optional<TomlSection> TomlSection::section(std::string_view key) {
  const toml::node* node = find(key);
  if (node == nullptr) return std::nullopt;
  if (!node->is_table()) refuse(key, "must be one table: [" + std::string(key) + "]");
  return child(*node->as_table(), key);
}

std::vector<TomlSection> TomlSection::sections(std::string_view key) {
  const toml::node* node = find(key);
  std::vector<TomlSection> tables;
  const auto add = [&](const toml::node& item) {
    if (!item.is_table()) refuse(key, "must be a list of tables: [[" + std::string(key) + "]]");
    tables.push_back(child(*item.as_table(), key));
  };
  if (node != nullptr && node->is_array()) {
    for (const toml::node& item : *node->as_array()) add(item);
  } else if (node != nullptr) {
    add(*node);
  }
  return tables;
}

}  // namespace tercet::agent
