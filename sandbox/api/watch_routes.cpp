#include "api/watch_routes.h"

#include <array>
#include <nlohmann/json.hpp>

#include "api/listing.h"
#include "common/encoding.h"

namespace tercet::sandbox {

Reply get_sandbox_output(const ControlCall& call) {
  constexpr std::array kKinds{"stdout", "stderr", "pty", "command", "end"};
  const OutputExcerpt excerpt = call.manager.output(call.id)->read(integer_parameter(call.request, "after"));
  Json entries = Json::array();
  for (const OutputEntry& entry : excerpt.entries) {
    entries.push_back({{"timestamp", rfc3339(entry.at)},
                       {"pid", entry.pid},
                       {"kind", kKinds.at(static_cast<std::size_t>(entry.kind))},
                       {"data", base64_encode(entry.bytes)}});
  }
  return {200, dump_json({{"entries", std::move(entries)}, {"last", excerpt.last}, {"skipped", excerpt.skipped}})};
}

Reply get_latency(const ControlCall& call) {
  const std::int64_t most = LatencyHistory::kSpan.count();
  const std::chrono::seconds span(integer_parameter(call.request, "seconds", 1, most).value_or(most));
  return {200, dump_json(call.metrics.history().report(span, std::chrono::system_clock::now()))};
}

}  // namespace tercet::sandbox
