#pragma once

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "common/fd.h"
#include "common/json.h"
#include "loop/events.h"
#include "loop/wording.h"

namespace tercet::agent {

// A model's or a tool's text must not drive the terminal.
inline std::string without_escapes(std::string_view text) {
  std::string shown(text);
  std::ranges::replace_if(shown, [](unsigned char byte) { return byte < ' ' && byte != '\n' && byte != '\t'; }, '?');
  return shown;
}

inline void print_output(std::string_view text) {
  write_all(STDOUT_FILENO, (isatty(STDOUT_FILENO) != 0 ? without_escapes(text) : std::string(text)) + '\n');
}

inline void print_remark(std::string_view text) { std::cerr << without_escapes(text) + '\n'; }

inline void print_columns(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      line.append(row[column]).append(widths[column] + 2 - row[column].size(), ' ');
    }
    print_output(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

inline Json report_json(const RunReport& report) {
  Json json{
      {"run", report.run}, {"status", to_string(report.status)}, {"steps", report.steps}, {"tokens", report.tokens}};
  if (report.status == RunStatus::done) json.update({{"answer", report.answer}, {"fallback", report.fallback}});
  if (!report.reason.empty()) json["reason"] = report.reason;
  if (const auto& call = report.call_in_doubt) {
    json["call_in_doubt"] = {{"id", call->id}, {"tool", call->name}, {"arguments", Json::parse(call->arguments)}};
  }
  return json;
}

// What a user can do about a run that is not done.
inline std::string advice_for(const RunReport& report, const std::filesystem::path& state) {
  const std::string resume = "tercet agent resume " + report.run + " --state " + shell_word(state.string());
  if (report.status != RunStatus::in_doubt) return "To go on: " + resume;
  return "Find out what happened, then run one of:\n  " + resume + " --settle done [--result TEXT]\n  " + resume +
         " --settle failed [--result TEXT]\n  " + resume + " --settle retry";
}

}  // namespace tercet::agent
