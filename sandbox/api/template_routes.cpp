#include "api/template_routes.h"

#include <algorithm>
#include <mutex>

#include "api/credentials.h"
#include "api/listing.h"
#include "api/replies.h"
#include "api/requests.h"
#include "common/encoding.h"

namespace tercet::sandbox {
namespace {

[[noreturn]] void refuse_unknown_template(const std::string& reference) {
  throw HttpError(404, "template '" + reference + "' not found", "template_not_found");
}

// Or a snapshot. With a tag, it must have that tag.
TemplateGroup require_template(const ControlCall& call, const std::string& reference) {
  Builder& builder = call.manager.builder();
  const std::optional<SnapshotInfo> exact = find_snapshot(call.manager, reference);
  const auto [name, tag] = split_reference(reference);
  std::optional<TemplateGroup> group = builder.find(exact ? exact->template_id() : builder.template_id(name));
  const bool is_built = group && !group->builds().empty() && (tag.empty() || group->find(tag) != nullptr);
  if (!group || (!exact && !is_built)) refuse_unknown_template(reference);
  return std::move(*group);
}

std::map<std::string, TemplateGroup> all_templates(const ControlCall& call) {
  std::vector<SnapshotInfo> entries = call.manager.snapshots();
  std::erase_if(entries, [](const SnapshotInfo& entry) { return !entry.sandbox_id.empty(); });
  return group_templates(std::move(entries));
}

bool asks_for_any(const HttpRequest& request, const char* parameter, const std::vector<std::string>& values) {
  const std::string wanted = lower_case(request.parameter(parameter).value_or(""));
  return wanted.empty() || std::ranges::find_first_of(values, split_text(wanted, ',')) != values.end();
}

}  // namespace

Reply list_all_templates(const ControlCall& call) {
  std::vector<TemplateGroup> groups;
  for (auto& [id, group] : all_templates(call)) groups.push_back(std::move(group));
  std::ranges::sort(groups, std::greater(),
                    [](const TemplateGroup& group) { return group.entries.front().created_at; });
  return {200, template_list_reply(groups)};
}

Reply list_templates(const ControlCall& call) {
  const auto all = all_templates(call);
  std::vector<SnapshotInfo> summaries;
  summaries.reserve(all.size());
  for (const auto& [id, group] : all) summaries.push_back(group.summary());
  const Page page = page_of(std::move(summaries), call.request);
  std::vector<TemplateGroup> groups;
  groups.reserve(page.items.size());
  for (const SnapshotInfo& summary : page.items) groups.push_back(all.at(summary.id));
  return {200, template_list_reply(groups), page.headers()};
}

Reply get_template(const ControlCall& call) { return {200, template_reply(require_template(call, call.id))}; }

Reply check_template_alias(const ControlCall& call) {
  // `base` is there for whoever asks, even before its first use has built it.
  const bool unbuilt = call.id == "base" && !find_snapshot(call.manager, call.id);
  return {200, template_alias_reply(unbuilt ? call.id : require_template(call, call.id).summary().id)};
}

Reply delete_template(const ControlCall& call) {
  Builder& builder = call.manager.builder();
  if (const std::string tag = split_reference(call.id).tag; !tag.empty()) {
    const TemplateGroup group = require_template(call, call.id);
    if (builder.remove_build(group.summary().id, tag)) return {};
    const SnapshotInfo* tagged = group.find(tag);
    call.manager.remove_snapshot(tagged != nullptr ? tagged->id : group.summary().id);
  } else if (!builder.remove(builder.template_id(call.id))) {
    refuse_unknown_template(call.id);
  }
  return {};
}

Reply build_template_from_image(const ControlCall& call) {
  const BuildRequest request = parse_build_request(call.body, call.manager.options().shape);
  HttpExchange& exchange = call.exchange;
  exchange.begin_response(200, {{"Content-Type", "application/x-ndjson"}});
  std::mutex writing;
  // A build outlasts a client that hangs up: others may be waiting for the same image.
  const Progress progress = [&](std::string_view line) {
    if (const Progress& operators = call.manager.options().progress) operators(line);
    const std::scoped_lock lock(writing);
    try {
      exchange.write_body(build_progress_line(line));
    } catch (const Error&) {
      return;
    }
  };
  std::string result;
  int status = 200;
  try {
    result = build_result_line(call.manager.build_template(request.name, request.image, request.shape, progress));
  } catch (const std::exception& failure) {
    const HttpError error = as_http_error(failure, 503);
    result = build_error_line(error);
    status = error.status();
  }
  exchange.write_body(result);
  exchange.end_response();
  return {status};
}

Reply open_build(const ControlCall& call) {
  const BuildOrder order = parse_build_order(call.body, call.manager.options().shape);
  return call.place(order.name, [&] { return Reply{202, opened_build_reply(call.manager.builder().open(order))}; });
}

Reply find_upload(const ControlCall& call) {
  const bool is_present = call.manager.builder().uploads().has(call.item);
  const HttpHeaders& headers = call.request.headers;
  const std::string origin =
      (call.request.encrypted || headers.get("X-Forwarded-Proto") == "https" ? "https://" : "http://") +
      headers.get("Host");
  return {201, upload_reply(is_present, origin + signed_upload_target(call.item, call.options.key,
                                                                      std::chrono::system_clock::now()))};
}

Reply receive_upload(const ControlCall& call) {
  if (call.request.body_length > kMaxUploadBytes) throw HttpError(413, "the archive is larger than 32 GiB");
  call.manager.builder().uploads().add(call.item, [&](std::span<char> into) { return call.exchange.read_body(into); });
  return {200};
}

// Harbor knows this 429 by "maximum number of concurrent", and waits.
Reply start_build(const ControlCall& call) {
  if (!call.manager.builder().start(call.id, call.item, parse_recipe(call.body)))
    throw HttpError(429, "the maximum number of concurrent builds, 512, has been reached");
  return {202};
}

Reply cancel_build(const ControlCall& call) {
  call.manager.builder().cancel(call.id, call.item);
  return {};
}

Reply get_build_status(const ControlCall& call) {
  const std::int64_t offset = integer_parameter(call.request, "logsOffset").value_or(0);
  const std::int64_t limit = integer_parameter(call.request, "limit", 0, 10'000).value_or(1000);
  return {200, build_status_reply(call.manager.builder().report(call.id, call.item, offset, limit))};
}

Reply list_builds(const ControlCall& call) {
  Builder& builder = call.manager.builder();
  std::vector<BuildReport> builds = builder.list(builder.template_id(call.id));
  if (builds.empty()) require_template(call, call.id);
  std::erase_if(builds, [&](const BuildReport& build) {
    return !asks_for_any(call.request, "statuses", {name_of(build.state)}) ||
           !asks_for_any(call.request, "tags", build.tags);
  });
  const Page page = page_of(std::move(builds), call.request);
  return {200, build_list_reply(page.items), page.headers()};
}

Reply list_template_tags(const ControlCall& call) { return {200, tag_list_reply(require_template(call, call.id))}; }

Reply add_template_tags(const ControlCall& call) {
  const TagRequest request = parse_tag_request(call.body, "target");
  return {201, assigned_tags_reply(call.manager.builder().add_tags(request.target, request.tags))};
}

Reply remove_template_tags(const ControlCall& call) {
  if (call.body.empty()) {  // the path also stands for a template or snapshot called "tags"
    ControlCall named = call;
    named.id = "tags";
    return delete_template(named);
  }
  const TagRequest request = parse_tag_request(call.body, "name");
  call.manager.builder().remove_tags(require_template(call, request.target).summary().id, request.tags);
  return {};
}

}  // namespace tercet::sandbox
