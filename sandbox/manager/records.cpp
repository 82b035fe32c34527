#include "manager/records.h"

#include <nlohmann/json.hpp>

// The names in this file are the stored format.
namespace nlohmann {

template <>
struct adl_serializer<std::chrono::seconds> {
  static void to_json(json& field, std::chrono::seconds value) { field = value.count(); }
  static void from_json(const json& field, std::chrono::seconds& value) {
    value = std::chrono::seconds(field.get<std::int64_t>());
  }
};

template <>
struct adl_serializer<tercet::sandbox::WallTime> {
  static void to_json(json& field, tercet::sandbox::WallTime value) {
    field = std::chrono::nanoseconds(value.time_since_epoch()).count();
  }
  static void from_json(const json& field, tercet::sandbox::WallTime& value) {
    value = tercet::sandbox::WallTime(std::chrono::nanoseconds(field.get<std::int64_t>()));
  }
};

// Null or true is on, and false is off. Lists need version 3 of the catalog.
template <>
struct adl_serializer<tercet::sandbox::OutboundRules> {
  using Rules = tercet::sandbox::OutboundRules;

  static void to_json(json& field, const Rules& rules) {
    if (!rules.is_on_or_off())
      field = {{"allow", rules.allow}, {"deny", rules.deny}};
    else if (rules == Rules::off())
      field = false;
  }
  static void from_json(const json& field, Rules& rules) {
    if (field.is_object())
      rules = {field.at("allow"), field.at("deny")};
    else
      rules = field.is_null() || field.get<bool>() ? Rules() : Rules::off();
  }
};

}  // namespace nlohmann

namespace tercet::sandbox {

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-use-internal-linkage, modernize-type-traits): inside the library's macros
NLOHMANN_JSON_SERIALIZE_ENUM(Phase, {{Phase::paused, "paused"}, {Phase::running, "running"}, {Phase::dozing, "dozing"}})
NLOHMANN_JSON_SERIALIZE_ENUM(OnTimeout, {{OnTimeout::pause, "pause"},
                                         {OnTimeout::kill, "kill"},
                                         {OnTimeout::pause_without_memory, "pause_without_memory"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Shape, cpus, memory_mib, disk_mib)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProcessDefaults, environment, user, folder)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SandboxOptions, template_name, metadata, environment, on_timeout, auto_resume,
                                   outbound, secure, public_traffic, proxy_host_mask, pause_when_idle, snapshot_every)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SandboxInfo, id, template_id, options, shape, defaults, timeout, started_at, ends_at,
                                   access_token, traffic_token, crashes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SandboxRecord, info, phase, never_saved, machine, address, suspended_at)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BuildMark, template_id, name, id, start_command, ready_command, variables)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SnapshotInfo, id, name, sandbox_id, image, shape, created_at)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SourceRecord, info, defaults, requirements, image_digest, image_layer, automatic)
// NOLINTEND(modernize-avoid-c-arrays, misc-use-internal-linkage, modernize-type-traits)

namespace {

std::string record_text(const nlohmann::json& fields) {
  return fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);  // a path need not be UTF-8
}

}  // namespace

int catalog_version_for(const SandboxRecord& record) { return record.info.options.outbound.is_on_or_off() ? 1 : 3; }

std::string encode_record(const SandboxRecord& record) {
  nlohmann::json fields = record;
  if (!record.info.ancestors.empty()) fields["ancestors"] = record.info.ancestors;
  return record_text(fields);
}

SandboxRecord decode_sandbox(const std::string& text) {
  const auto fields = nlohmann::json::parse(text);
  SandboxRecord record = fields;
  record.info.ancestors = fields.value("ancestors", Ancestors());
  return record;
}

std::string encode_record(const SourceRecord& record) {
  nlohmann::json fields = record;
  if (!record.info.build.template_id.empty()) fields["build"] = record.info.build;
  if (!record.info.ancestors.empty()) fields["ancestors"] = record.info.ancestors;
  return record_text(fields);
}

SourceRecord decode_source(const std::string& text) {
  const auto fields = nlohmann::json::parse(text);
  SourceRecord record = fields;
  record.info.build = fields.value("build", BuildMark());
  record.info.ancestors = fields.value("ancestors", Ancestors());
  return record;
}

}  // namespace tercet::sandbox
