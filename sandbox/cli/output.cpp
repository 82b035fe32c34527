#include "cli/output.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "common/fd.h"

namespace tercet::sandbox {

void print_json(const Json& value) { print_line(dump_json(value)); }

void print_line(std::string_view line) { write_all(STDOUT_FILENO, std::string(line) + '\n'); }

std::string printable(std::string_view text) {
  std::string shown(text);
  std::ranges::replace_if(shown, [](unsigned char letter) { return letter < ' ' && letter != '\n'; }, '?');
  return shown;
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column)
      line.append(row[column]).append(widths[column] + 2 - row[column].size(), ' ');
    std::ranges::replace(line, '\n', ' ');
    print_line(printable(line.substr(0, line.find_last_not_of(' ') + 1)));
  }
}

void print_failure(std::string_view message, bool json) {
  std::cerr << (json ? dump_json({{"error", message}}) : "tercet sandbox: " + printable(message)) + '\n';
}

}  // namespace tercet::sandbox
