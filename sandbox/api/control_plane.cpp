#include <array>

#include "api/listing.h"
#include "api/member_routes.h"
#include "api/replies.h"
#include "api/requests.h"
#include "api/routes.h"
#include "api/template_routes.h"
#include "api/usage_routes.h"
#include "api/watch_routes.h"
#include "common/encoding.h"

namespace tercet::sandbox {
namespace {

HttpHeaders report_stall(const ControlCall& call, const char* operation, std::chrono::microseconds stall) {
  call.metrics.time_stall(operation, stall);
  return {{"Server-Timing", "stall;dur=" + std::to_string(std::chrono::duration<double, std::milli>(stall).count())}};
}

SandboxInfo require_running(const ControlCall& call) {
  SandboxInfo sandbox = call.manager.get(call.id);
  if (sandbox.paused) throw HttpError(409, "sandbox " + call.id + " is paused");
  return sandbox;
}

// NAME:default is a snapshot's name if there is one, and otherwise an image's.
std::string resolve_template_name(const Manager& manager, const std::string& name) {
  std::string bare = without_default_tag(name);
  if (bare == name || bare == "base") return bare;
  const std::optional<SnapshotInfo> snapshot = find_snapshot(manager, name);
  return snapshot && snapshot->name != name ? bare : name;
}

Reply create_here(const ControlCall& call, CreateRequest request) {
  request.options.template_name = resolve_template_name(call.manager, request.options.template_name);
  const SandboxInfo sandbox = call.manager.create(request.options, request.timeout, request.drives, call.wanted);
  try {
    request.size.check(sandbox.shape);
  } catch (const HttpError&) {
    call.manager.remove(sandbox.id);
    throw;
  }
  return {201, sandbox_reply(sandbox, call.domain())};
}

Reply create_sandbox(const ControlCall& call) {
  const CreateRequest request = parse_create_request(call.body, call.options);
  return call.place(call.manager.origin_name(request.options), [&] { return create_here(call, request); });
}

Reply list_running_sandboxes(const ControlCall& call) {
  std::vector<SandboxInfo> sandboxes = filter_sandboxes(call.manager.list(), call.request);
  std::erase_if(sandboxes, [](const SandboxInfo& sandbox) { return sandbox.paused; });
  return {200, sandbox_list_reply(sandboxes)};
}

Reply list_sandboxes(const ControlCall& call) {
  const Page page = page_of(filter_sandboxes(call.manager.list(), call.request), call.request);
  return {200, sandbox_list_reply(page.items), page.headers()};
}

Reply get_sandbox(const ControlCall& call) {
  const bool outbound = call.manager.options().network.outbound;
  return {200, sandbox_detail_reply(call.manager.get(call.id), call.domain(), outbound)};
}

Reply kill_sandbox(const ControlCall& call) {
  call.manager.remove(call.id);
  return {};
}

Reply set_sandbox_timeout(const ControlCall& call) {
  call.manager.set_timeout(call.id, parse_timeout_request(call.body));
  return {};
}

Reply refresh_sandbox(const ControlCall& call) {
  const std::chrono::seconds duration = parse_refresh_request(call.body);
  if (require_running(call).ends_at < std::chrono::system_clock::now() + duration)
    call.manager.set_timeout(call.id, duration);
  return {};
}

Reply pause_sandbox(const ControlCall& call) {
  const PauseRequest request = parse_pause_request(call.body);
  if (request.require_healthy_guest) {
    require_running(call);
    call.manager.guest(call.id).link->usage(Clock::now() + std::chrono::seconds(5));
  }
  if (!call.manager.pause(call.id, request.keep_memory))
    throw HttpError(409, "sandbox " + call.id + " is already paused");
  return {};
}

Reply connect_sandbox(const ControlCall& call) {
  const ResumeRequest request = parse_resume_request(call.body);
  const SandboxInfo before = call.manager.get(call.id);
  request.size.check(before.shape);
  if (request.auto_pause.value_or(false) && before.options.on_timeout == OnTimeout::kill)
    throw HttpError(400, "autoPause is not supported here: set it when the sandbox is created", "not_supported");
  const bool resumed = call.manager.resume(call.id, request.timeout, call.wanted);
  if (resumed && !request.keep_memory) {
    call.manager.pause(call.id, false);
    call.manager.resume(call.id, request.timeout);
  }
  return {resumed ? 201 : 200, sandbox_reply(before, call.domain())};
}

Reply resume_sandbox(const ControlCall& call) {
  if (!call.manager.get(call.id).paused) throw HttpError(409, "sandbox " + call.id + " is already running");
  return {201, connect_sandbox(call).json};
}

Reply fork_sandbox(const ControlCall& call) {
  const ForkRequest request = parse_fork_request(call.body);
  const ForkReport report = call.manager.fork(call.id, request.count, request.timeout, call.wanted);
  return {201, fork_reply(report, call.domain()), report_stall(call, "fork", report.stall)};
}

Reply snapshot_sandbox(const ControlCall& call) {
  const SnapshotReport report = call.manager.snapshot(call.id, parse_snapshot_request(call.body));
  HttpHeaders headers = report_stall(call, "snapshot", report.stall);
  headers.add("Tercet-Written-Bytes", std::to_string(report.written_bytes));
  if (const SnapshotInfo& made = report.snapshot; call.fleet != nullptr)
    call.fleet->note_warm(made.name.empty() ? made.id : made.name);
  return {201, snapshot_reply(report.snapshot), headers};
}

Reply update_sandbox_network(const ControlCall& call) {
  call.manager.set_outbound(call.id, parse_network_request(call.body));
  return {};
}

Reply set_paused_retention(const ControlCall& call) {
  parse_retention_request(call.body);
  call.manager.get(call.id);
  return {};
}

Reply get_sandbox_logs(const ControlCall& call) {
  const WallTime start = call.manager.get(call.id).started_at;
  const std::vector<LogLine> lines = select_log_lines(call.manager.console(call.id), start, call.request);
  return {200, log_reply(lines, call.request.path.starts_with("/v2/"))};
}

Reply list_snapshots(const ControlCall& call) {
  const Page page = page_of(filter_snapshots(call.manager.snapshots(), call.request), call.request);
  return {200, snapshot_list_reply(page.items), page.headers()};
}

Reply report_health(const ControlCall& /*call*/) { return {200, R"({"status":"ok"})"}; }

Reply report_metrics(const ControlCall& call) {
  call.exchange.respond(200, {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}},
                        call.metrics.render(call.manager.status(), call.fleet));
  return {200};
}

// The first that fits is taken.
constexpr std::array kControlRoutes{
    Route{"GET", "/health", "health", report_health},
    Route{"GET", "/metrics", "metrics", report_metrics},
    Route{"POST", "/sandboxes", "create", create_sandbox},
    Route{"POST", "/v2/sandboxes", "create", create_sandbox},
    Route{"GET", "/sandboxes", "list", list_running_sandboxes},
    Route{"GET", "/v2/sandboxes", "list", list_sandboxes},
    Route{"GET", "/sandboxes/metrics", "usage", get_latest_usage},
    Route{"GET", "/sandboxes/{id}", "get", get_sandbox},
    Route{"DELETE", "/sandboxes/{id}", "kill", kill_sandbox},
    Route{"POST", "/sandboxes/{id}/timeout", "timeout", set_sandbox_timeout},
    Route{"POST", "/sandboxes/{id}/refreshes", "timeout", refresh_sandbox},
    Route{"POST", "/sandboxes/{id}/pause", "pause", pause_sandbox},
    Route{"POST", "/sandboxes/{id}/resume", "resume", resume_sandbox},
    Route{"POST", "/sandboxes/{id}/connect", "connect", connect_sandbox},
    Route{"POST", "/v2/sandboxes/{id}/connect", "connect", connect_sandbox},
    Route{"POST", "/sandboxes/{id}/fork", "fork", fork_sandbox},
    Route{"POST", "/sandboxes/{id}/snapshots", "snapshot", snapshot_sandbox},
    Route{"PUT", "/sandboxes/{id}/network", "network", update_sandbox_network},
    Route{"PUT", "/sandboxes/{id}/paused-retention", "retention", set_paused_retention},
    Route{"GET", "/sandboxes/{id}/metrics", "usage", get_sandbox_usage},
    Route{"GET", "/sandboxes/{id}/logs", "logs", get_sandbox_logs},
    Route{"GET", "/v2/sandboxes/{id}/logs", "logs", get_sandbox_logs},
    Route{"GET", "/tercet/sandboxes/{id}/output", "output", get_sandbox_output},
    Route{"GET", "/tercet/latency", "latency", get_latency},
    Route{"GET", "/snapshots", "list_snapshots", list_snapshots},
    Route{"GET", "/templates", "list_templates", list_all_templates},
    Route{"GET", "/v2/templates", "list_templates", list_templates},
    Route{"GET", "/v2/templates/{id}", "get_template", get_template},
    Route{"GET", "/templates/aliases/{id}", "get_template", check_template_alias},
    Route{"POST", "/templates/tags", "tag", add_template_tags},
    Route{"DELETE", "/templates/tags", "tag", remove_template_tags},
    Route{"GET", "/templates/{id}/tags", "get_template", list_template_tags},
    Route{"POST", "/v2/templates", "open_build", open_build},
    Route{"POST", "/v3/templates", "open_build", open_build},
    Route{"GET", "/templates/{id}/files/{hash}", "find_upload", find_upload},
    Route{"PUT", "/tercet/uploads/{hash}", "upload", receive_upload},
    Route{"POST", "/v2/templates/{id}/builds/{build}", "start_build", start_build},
    Route{"DELETE", "/tercet/templates/{id}/builds/{build}", "cancel_build", cancel_build},
    Route{"GET", "/templates/{id}/builds/{build}/status", "get_build", get_build_status},
    Route{"GET", "/templates/{id}/builds", "get_build", list_builds},
    Route{"DELETE", "/templates/{id}", "delete_template", delete_template},
    Route{"POST", "/tercet/templates", "build_template", build_template_from_image},
    Route{"GET", "/tercet/ready", "ready", report_readiness},
    Route{"GET", "/tercet/members", "list_members", list_members},
    Route{"POST", "/tercet/members/{member}/drain", "drain", drain_member},
    Route{"DELETE", "/tercet/members/{member}/drain", "drain", drain_member},
};

}  // namespace

std::span<const Route> control_routes() { return kControlRoutes; }

}  // namespace tercet::sandbox
