#include "image/apt.h"

#include <algorithm>
#include <array>

#include "common/fd.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;

Tool Apt::command(std::vector<std::string> arguments) const {
  arguments.insert(arguments.begin() + 1, options_.begin(), options_.end());
  return {.arguments = std::move(arguments), .environment = {"LC_ALL=C"}, .folder = folder_};
}

void Apt::refresh() {
  fs::create_directories(folder_ / "lists/partial");
  fs::create_directories(folder_ / "state/archives/partial");
  // The host's hooks would act on the host's own lists and caches.
  replace_file(folder_ / "apt.conf", "#clear APT::Update;\n");
  options_ = {"-c", folder_ / "apt.conf",
              "-o", "Dir::State::Lists=" + (folder_ / "lists").string(),
              "-o", "Dir::Cache=" + (folder_ / "state").string(),
              "-o", "Acquire::Languages=none"};
  const Tool update = command({"apt-get", "update", "-o", "Acquire::Retries=2"});
  // One broken third-party source fails the update, and yet leaves the lists that matter.
  const ToolResult result = try_tool(update);
  if (result.status != 0 && run_tool(command({"apt-get", "indextargets"})).empty()) run_tool(update);
}

std::vector<std::string> Apt::dependencies(const std::string& package) const {
  std::vector<std::string> names;
  for (const std::string& line : split_on(try_tool(command({"apt-cache", "depends", package})).output, '\n')) {
    const std::vector<std::string> words = split_on(line, ' ');
    if (words.size() == 2 && words[0] == "Depends:") names.push_back(words[1]);
  }
  return names;
}

void Apt::unpack(const std::vector<std::string>& packages, const fs::path& into) const {
  Tool download = command({"apt-get", "download", "-o", "Acquire::Retries=2"});
  download.arguments.insert(download.arguments.end(), packages.begin(), packages.end());
  download.folder = folder_ / "packages";
  fs::remove_all(download.folder);
  fs::create_directories(download.folder);
  run_tool(download);
  for (const fs::path& package : fs::directory_iterator(download.folder))
    run_tool({.arguments = {"dpkg-deb", "--extract", package, into}});
}

std::optional<std::string> Apt::debian_mirror(const std::string& label) const {
  const std::vector<std::string> mirrors = split_on(
      run_tool(command({"apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: " + label})),
      '\n');
  const auto usable = std::ranges::find_if(mirrors, [](const std::string& uri) { return !uri.starts_with("cdrom:"); });
  if (usable == mirrors.end()) return std::nullopt;
  return *usable;
}

std::string Apt::network_settings() const {
  constexpr std::array kTopics{"Acquire::http", "Acquire::Force", "Acquire::Check-", "Acquire::Retries"};
  std::string settings;
  for (const std::string& line : split_on(run_tool(command({"apt-config", "dump", "--no-empty"})), '\n'))
    if (std::ranges::any_of(kTopics, [&](const char* topic) { return line.starts_with(topic); }))
      settings += line + "\n";
  const Tool passwords =
      command({"apt-config", "shell", "netrc", "Dir::Etc::netrc/f", "netrcparts", "Dir::Etc::netrcparts/d"});
  for (const std::string& line : split_on(run_tool(passwords), '\n'))
    if (const auto parts = split_on(line, '\''); parts.size() == 2)  // name='path'
      settings += "Dir::Etc::" + parts[0].substr(0, parts[0].size() - 1) + " \"" + parts[1] + "\";\n";
  return settings;
}

}  // namespace tercet::sandbox
