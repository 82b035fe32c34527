#include "guest/module_index.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "guest/text.h"

namespace tercet::sandbox::agent {
namespace {

// In a module's name, - and _ are the same.
std::string normal_name(std::string_view name) {
  std::string normal(name);
  std::ranges::replace(normal, '-', '_');
  return normal;
}

std::string_view stem_of_module(std::string_view file) {
  file.remove_prefix(file.rfind('/') + 1);
  return file.substr(0, file.find('.'));
}

bool same_module(std::string_view left, std::string_view right) {
  return left.size() == right.size() && normal_name(left) == normal_name(right);
}

// NOLINTBEGIN(misc-no-recursion): each module is visited once
class LoadOrder {
 public:
  explicit LoadOrder(const ModuleIndex& index) : index_(index) {}

  void add(std::string_view name) {
    if (add_module(name)) return;
    const std::string alias(name);
    for (std::string_view rest = index_.aliases; !rest.empty();) {
      std::string_view line = take_line(rest);
      if (take_word(line) != "alias") continue;
      const std::string_view pattern = take_word(line);
      const std::size_t plain = pattern.find_first_of("*?[");
      const bool matches = plain == std::string_view::npos
                               ? same_module(pattern, name)
                               : name.starts_with(pattern.substr(0, plain)) &&
                                     fnmatch(std::string(pattern).c_str(), alias.c_str(), 0) == 0;
      if (matches) add_module(take_word(line));
    }
  }

  std::vector<std::string> files;

 private:
  bool add_module(std::string_view name) {
    for (std::string_view rest = index_.dependencies; !rest.empty();) {
      std::string_view needed = take_line(rest);
      const std::string_view file = take_until(needed, ':');
      if (file.empty() || !same_module(stem_of_module(file), name)) continue;
      if (!visited_.insert(file).second) return true;
      add_soft_dependencies(name, "pre:");
      while (!needed.empty()) add_module(stem_of_module(take_word(needed)));
      files.emplace_back(file);
      add_soft_dependencies(name, "post:");
      return true;
    }
    return false;
  }

  void add_soft_dependencies(std::string_view name, std::string_view when) {
    for (std::string_view rest = index_.soft_dependencies; !rest.empty();) {
      std::string_view line = take_line(rest);
      if (take_word(line) != "softdep" || !same_module(take_word(line), name)) continue;
      for (std::string_view section; !line.empty();) {
        const std::string_view word = take_word(line);
        if (word.ends_with(':'))
          section = word;
        else if (section == when)
          add(word);
      }
    }
  }

  const ModuleIndex& index_;
  std::set<std::string_view> visited_;
};
// NOLINTEND(misc-no-recursion)

}  // namespace

std::vector<std::string> ModuleIndex::files_for(std::string_view name) const {
  LoadOrder order(*this);
  order.add(name);
  return order.files;
}

}  // namespace tercet::sandbox::agent
