#include "image/build_context.h"

#include <fnmatch.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/error.h"
#include "common/sha256.h"
#include "image/archive.h"
#include "image/blob_store.h"
#include "image/dockerfile_text.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;
namespace {

// Nothing leads above the context, as in Docker.
std::vector<std::string> names_in_pattern(const std::string& pattern) {
  return split_on(fs::path('/' + pattern).lexically_normal().string(), '/');
}

// Whether the pattern fits the path, or a folder above it. ** stands for any number of folders.
bool fits_or_holds(const std::vector<std::string>& pattern, const std::vector<std::string>& path) {
  std::vector<std::size_t> ends{0};  // how many of the path's names the pattern so far can stand for, rising
  for (const std::string& wanted : pattern) {
    std::vector<std::size_t> next;
    if (wanted == "**" && !ends.empty()) {
      for (std::size_t end = ends[0] + (&wanted == &pattern.back() ? 1 : 0); end <= path.size(); ++end)
        next.push_back(end);
    } else {
      for (const std::size_t end : ends)
        if (end < path.size() && fnmatch(wanted.c_str(), path[end].c_str(), 0) == 0) next.push_back(end + 1);
    }
    ends = std::move(next);
  }
  return !pattern.empty() && !ends.empty();
}

}  // namespace

BuildContext::BuildContext(const fs::path& folder, const fs::path& dockerfile) : folder_(fs::canonical(folder)) {
  fs::path list = dockerfile.string() + ".dockerignore";
  if (!fs::exists(list)) list = folder_ / ".dockerignore";
  if (!fs::exists(list)) return;
  try {
    for (const std::string& line : lines_of_text(read_file(list))) {
      std::string pattern = without_blanks(line);
      if (pattern.empty() || line.starts_with('#')) continue;
      const bool is_exception = pattern.starts_with('!');
      if (is_exception) pattern = without_blanks(pattern.substr(1));
      if (pattern.starts_with("**") && pattern.size() > 2 && pattern[2] != '/')
        pattern.insert(2, "/*");  // **.log is at any depth
      rules_.push_back({names_in_pattern(pattern), is_exception});
    }
  } catch (const Error& error) {
    throw Error(Fault::invalid, "cannot use " + list.string() + ": " + error.what());
  }
}

bool BuildContext::ignores(const fs::path& path) const {
  const std::vector<std::string> names = names_in_pattern(path.lexically_relative(folder_));
  bool ignored = false;
  for (const Rule& rule : rules_)
    if (rule.is_exception == ignored && fits_or_holds(rule.names, names)) ignored = !ignored;
  return ignored;
}

bool BuildContext::has_exception_within(const fs::path& folder) const {
  const std::vector<std::string> names = names_in_pattern(folder.lexically_relative(folder_));
  return std::ranges::any_of(rules_, [&](const Rule& rule) {
    const auto fits = [](const std::string& wanted, const std::string& name) {
      return wanted != "**" && fnmatch(wanted.c_str(), name.c_str(), 0) == 0;
    };
    const auto [wanted, name] = std::ranges::mismatch(rule.names, names, fits);
    return rule.is_exception && wanted != rule.names.end() && (name == names.end() || *wanted == "**");
  });
}

fs::path BuildContext::real_path(const fs::path& path) const {
  fs::path real = fs::canonical(path);
  if (*real.lexically_relative(folder_).begin() == "..")
    throw Error(Fault::invalid, in_quotes(path.string()) + " leads out of the context");
  return real;
}

std::vector<fs::path> BuildContext::find(const std::string& pattern) const {
  std::vector<fs::path> found{folder_};
  for (const std::string& wanted : names_in_pattern(pattern)) {
    for (const fs::path& parent : std::exchange(found, {})) {
      if (!fs::is_directory(parent)) continue;
      for (const fs::path& path : fs::directory_iterator(parent))
        if (path.filename() == wanted || fnmatch(wanted.c_str(), path.filename().c_str(), 0) == 0)
          found.push_back(path);
    }
  }
  const bool was_there = !found.empty();
  std::erase_if(found, [&](const fs::path& path) {
    std::error_code loop;
    if (!fs::exists(path, loop) || (fs::is_symlink(path) && ignores(path))) return true;
    const fs::path real = real_path(path);
    return ignores(real) && (!has_exception_within(real) || contents(real).empty());
  });
  if (found.empty() && pattern.find_first_of("*?[") == std::string::npos)
    throw Error(Fault::invalid, in_quotes(pattern) + " is not in the context " + folder_.string() +
                                    (was_there ? ": .dockerignore names it, or it is a broken link" : ""));
  std::ranges::sort(found);
  return found;
}

std::vector<fs::path> BuildContext::contents(const fs::path& folder) const {
  std::vector<fs::path> paths;
  if (!fs::is_directory(folder)) return paths;
  for (std::vector<fs::path> unread{real_path(folder)}; !unread.empty();) {
    const fs::directory_iterator entries(unread.back());
    unread.pop_back();
    for (const fs::directory_entry& entry : entries) {
      const bool is_ignored = ignores(entry);
      if (!is_ignored) paths.push_back(entry);
      if (!entry.is_symlink() && entry.is_directory() && (!is_ignored || has_exception_within(entry)))
        unread.push_back(entry);
    }
  }
  std::ranges::sort(paths);
  return paths;
}

std::string BuildContext::pack(const std::vector<fs::path>& sources, const fs::path& archive) const {
  ArchiveWriter tar(archive, ArchiveWriter::Format::tar);
  tar.add(".", S_IFDIR | 0755);
  Sha256 hash;
  const auto add = [&](const std::string& name, const fs::path& path) {
    struct stat status{};
    if (lstat(path.c_str(), &status) < 0) throw_errno("read " + path.string());
    if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode) && !S_ISLNK(status.st_mode)) return;
    tar.add_copy(name, path, status);
    hash.add(name + '\0' + std::to_string(status.st_mode) + '\0');
    if (S_ISREG(status.st_mode)) hash.add(digest_of_file(path));
    if (S_ISLNK(status.st_mode)) hash.add(fs::read_symlink(path).string() + '\0');
  };
  for (const fs::path& source : sources) {
    const fs::path real = real_path(source);
    if (!fs::is_directory(real)) add(source.filename(), real);
    for (const fs::path& path : contents(real)) add(path.lexically_relative(real), path);
  }
  tar.finish();
  return hash.finish();
}

bool is_tar_file(const fs::path& path) try {
  if (!fs::is_regular_file(path)) return false;
  Decompressor source(path);
  return TarReader([&] { return source.next(); }).next_entry() != nullptr;
} catch (const Error&) {
  return false;
}

}  // namespace tercet::sandbox
