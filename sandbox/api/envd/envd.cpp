#include "api/envd/envd.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "api/envd/connect.h"
#include "api/envd/transfer.h"

namespace tercet::sandbox {
namespace envd {
namespace {

void answer_metrics(GuestExchange& exchange) {
  const auto before = exchange.ask<wire::Usage>(wire::ReportUsage{});
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  const auto now = exchange.ask<wire::Usage>(wire::ReportUsage{});
  const double busy = static_cast<double>(now.cpu_busy - before.cpu_busy) /
                      static_cast<double>(std::max<std::uint64_t>(now.cpu_total - before.cpu_total, 1));
  const Json metrics{{"ts", std::chrono::system_clock::to_time_t(std::chrono::system_clock::now())},
                     {"cpu_count", exchange.guest().sandbox.shape.cpus},
                     {"cpu_used_pct", 100 * std::min(busy, 1.0)},
                     {"mem_total", now.memory_total},
                     {"mem_used", now.memory_used},
                     {"mem_cache", now.memory_cached},
                     {"mem_total_mib", now.memory_total / kMiB},
                     {"mem_used_mib", now.memory_used / kMiB},
                     {"disk_used", now.disk_used},
                     {"disk_total", now.disk_total}};
  exchange.http().respond_json(200, dump_json(metrics));
}

void answer_environment(GuestExchange& exchange) {
  const wire::Pairs pairs = exchange.environment();
  exchange.http().respond_json(200, dump_json(Labels(pairs.begin(), pairs.end())));
}

void answer_upload(GuestExchange& exchange) {
  Json files = Json::array();
  for (const wire::Entry& entry : upload_files(exchange)) {
    Json file{{"name", base_name(entry.path)}, {"path", entry.path}, {"type", "file"}};
    for (const auto& [key, value] : entry.metadata) file["metadata"][key] = value;
    files.push_back(std::move(file));
  }
  exchange.http().respond_json(200, dump_json(files));
}

int status_of_problem(wire::Problem problem) {
  if (problem == wire::Problem::not_found) return 404;
  if (problem == wire::Problem::unknown_user) return 401;
  if (problem == wire::Problem::no_space) return 507;
  return problem == wire::Problem::other ? 500 : 400;
}

void serve_plain_route(GuestExchange& exchange) {
  const std::string& path = exchange.request().path;
  const std::string& method = exchange.request().method;
  if (path != "/files" && path != "/health" && path != "/metrics" && path != "/envs")
    throw HttpError(404, "the sandbox has no route " + path);
  if (path == "/files" && method == "POST")
    answer_upload(exchange);
  else if (method != "GET" && method != "HEAD")
    throw HttpError(405, path + " does not take " + method);
  else if (path == "/files")
    download_file(exchange);
  else if (path == "/metrics")
    answer_metrics(exchange);
  else if (path == "/envs")
    answer_environment(exchange);
  else
    exchange.http().respond(204, {});
}

}  // namespace
}  // namespace envd

void serve_envd(HttpExchange& exchange, const GuestLease& guest) {
  for (const auto methods : {envd::process_methods(), envd::filesystem_methods()}) {
    const auto method = std::ranges::find(methods, exchange.request().path, &envd::Rpc::Method::name);
    if (method == methods.end()) continue;
    if (exchange.request().method != "POST") throw HttpError(405, "an RPC takes POST");
    envd::Rpc::serve(exchange, guest, *method);
    return;
  }
  try {
    envd::GuestExchange plain(exchange, guest);
    envd::serve_plain_route(plain);
  } catch (const wire::Refusal& refusal) {
    throw HttpError(envd::status_of_problem(refusal.problem()), refusal.what());
  }
}

}  // namespace tercet::sandbox
