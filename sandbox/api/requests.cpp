#include "api/requests.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "api/listing.h"
#include "common/encoding.h"
#include "common/error.h"
#include "common/json.h"

namespace tercet::sandbox {
namespace {

constexpr const char* kDrivesKey = "tercet.drives";
constexpr int kDefaultDriveMib = 1024;

// One object of a request. A field that is null counts as absent.
class RequestFields {
 public:
  explicit RequestFields(std::string_view body) : object_(trim_space(body).empty() ? Json() : parse_json(body)) {
    if (!object_.is_object() && !object_.is_null()) throw HttpError(400, "the request's body must be a JSON object");
  }

  RequestFields object(const char* name) const {
    const Json* value = typed(name, &Json::is_object, "an object");
    return {value != nullptr ? *value : Json(), prefix_ + name + '.'};
  }

  std::optional<bool> flag(const char* name) const {
    const Json* value = typed(name, &Json::is_boolean, "true or false");
    return value != nullptr ? std::optional(value->get<bool>()) : std::nullopt;
  }

  std::optional<int> integer(const char* name, int least, int most) const {
    const std::string expected = "a whole number from " + std::to_string(least) + " to " + std::to_string(most);
    const Json* value = typed(name, &Json::is_number, expected);
    if (value == nullptr) return std::nullopt;
    const auto number = value->get<double>();
    if (number < least || number > most || number != static_cast<int>(number)) reject(name, expected);
    return static_cast<int>(number);
  }

  std::optional<std::chrono::seconds> seconds(const char* name) const {
    const auto count = integer(name, 0, kMaxSeconds);
    return count ? std::optional(std::chrono::seconds(*count)) : std::nullopt;
  }

  std::string text(const char* name, std::size_t longest) const {
    const std::string expected = "a string of at most " + std::to_string(longest) + " bytes, on one line";
    const Json* value = typed(name, &Json::is_string, expected);
    std::string text = value != nullptr ? value->get<std::string>() : "";
    if (text.size() > longest || std::ranges::any_of(text, [](unsigned char letter) { return letter < ' '; }))
      reject(name, expected);
    return text;
  }

  // Of any length, and with any line breaks.
  std::string long_text(const char* name) const {
    const Json* value = typed(name, &Json::is_string, "a string");
    return value != nullptr ? value->get<std::string>() : "";
  }

  std::vector<std::string> texts(const char* name) const {
    const Json& items = list(name, &Json::is_string, "a list of strings");
    return {items.begin(), items.end()};
  }

  std::vector<RequestFields> objects(const char* name, std::size_t most) const {
    const std::string expected = "a list of at most " + std::to_string(most) + " objects";
    std::vector<RequestFields> items;
    for (const Json& item : list(name, &Json::is_object, expected)) {
      if (items.size() == most) reject(name, expected);
      items.push_back({item, prefix_ + name + '[' + std::to_string(items.size()) + "]."});
    }
    return items;
  }

  Labels labels(const char* name, std::size_t most_bytes) const {
    Labels labels;
    std::size_t bytes = 0;
    const RequestFields entries = object(name);
    for (const auto& [key, value] : entries.object_.items()) {
      if (!value.is_string()) entries.reject(key.substr(0, 100), "a string");
      bytes += key.size() + labels.emplace(key, value.get<std::string>()).first->second.size();
    }
    if (labels.size() > kMaxLabels || bytes > most_bytes)
      reject(name, "at most " + std::to_string(kMaxLabels) + " entries and " + std::to_string(most_bytes) + " bytes");
    return labels;
  }

  // A metadata value that is JSON, as a field of an object.
  static RequestFields of_label(const std::string& key, const std::string& text) {
    try {
      return {Json{{key, parse_json(text)}}, "metadata."};
    } catch (const std::exception& error) {
      throw HttpError(400, "metadata." + key + " must be JSON: " + error.what());
    }
  }

  void allow_only(std::initializer_list<std::string_view> names) const {
    for (const auto& [name, value] : object_.items())
      if (std::ranges::count(names, name) == 0) fail(name.substr(0, 100) + " is not a known field");
  }

  bool has(const char* name) const { return object_.contains(name) && !object_.at(name).is_null(); }

  void refuse_if_used(const char* name, const std::string& why) const {
    if (has(name) && !object_.at(name).empty()) refuse(name, why);
  }

  [[noreturn]] void refuse(const char* name, const std::string& why) const {
    throw HttpError(400, prefix_ + name + " is not supported: " + why, "not_supported");
  }

  [[noreturn]] void reject(const std::string& name, const std::string& expected) const {
    fail(name + " must be " + expected);
  }

  // The message begins with a field's name.
  [[noreturn]] void fail(const std::string& message) const { throw HttpError(400, prefix_ + message); }

 private:
  RequestFields(Json object, std::string prefix) : object_(std::move(object)), prefix_(std::move(prefix)) {}

  const Json* typed(const char* name, bool (Json::*is_right)() const noexcept, const std::string& expected) const {
    if (!has(name)) return nullptr;
    const Json& value = object_.at(name);
    if (!(value.*is_right)()) reject(name, expected);
    return &value;
  }

  const Json& list(const char* name, bool (Json::*is_right)() const noexcept, const std::string& expected) const {
    static const Json none = Json::array();
    const Json* items = typed(name, &Json::is_array, expected);
    if (items != nullptr && !std::ranges::all_of(*items, is_right)) reject(name, expected);
    return items != nullptr ? *items : none;
  }

  Json object_;
  std::string prefix_;
};

SizeRequest read_size(const RequestFields& fields) {
  return {fields.integer("cpuCount", 1, 255), fields.integer("memoryMB", 1, 1 << 22)};
}

Shape read_shape(const RequestFields& fields, const Shape& defaults) {
  const SizeRequest size = read_size(fields);
  return {size.cpus.value_or(defaults.cpus), size.memory_mib.value_or(defaults.memory_mib),
          fields.integer("diskSizeMB", 1, 1 << 24).value_or(defaults.disk_mib)};
}

RegistryLogin read_login(const RequestFields& registry) {
  const std::string type = registry.text("type", 255);
  if (type == "gcp") return {"_json_key", registry.long_text("serviceAccountJson")};
  if (!type.empty() && type != "registry")
    registry.refuse("type",
                    "give a username and a password. For ECR, AWS and what `aws ecr get-login-password` prints");
  return {registry.text("username", 4096), registry.long_text("password")};
}

OutboundRules read_outbound(const RequestFields& network, std::optional<bool> internet_access) {
  network.refuse_if_used("rules", "outbound requests are not rewritten");
  network.refuse_if_used("egressProxy", "outbound traffic leaves through the host");
  network.refuse_if_used("dnsServers", "guests use the host's resolver. Put any other in allowOut");
  OutboundRules rules{network.texts("allowOut"), network.texts("denyOut")};
  if (!internet_access.value_or(true) && std::ranges::count(rules.deny, kAllTraffic) == 0)
    rules.deny.emplace_back(kAllTraffic);
  try {
    std::ignore = OutboundPolicy(rules);
  } catch (const Error& error) {
    network.fail(error.what());
  }
  return rules;
}

void refuse_retention(const RequestFields& fields) {
  fields.refuse_if_used("pausedRetentionSeconds", "a paused sandbox is kept until it is killed");
}

void read_lifecycle(const RequestFields& fields, SandboxOptions& options) {
  refuse_retention(fields);
  const bool keep_memory = fields.flag("autoPauseMemory").value_or(true);
  if (fields.flag("autoPause").value_or(false))
    options.on_timeout = keep_memory ? OnTimeout::pause : OnTimeout::pause_without_memory;
  options.auto_resume = fields.object("autoResume").flag("enabled").value_or(false);
  if (options.auto_resume && options.on_timeout == OnTimeout::pause_without_memory)
    fields.reject("autoPauseMemory", "true when autoResume is enabled");
}

// Without ".", and without slashes at its end or next to another.
std::string read_plain_path(const RequestFields& fields, const char* name, const std::string& path) {
  std::string plain;
  for (const std::string_view part : split_text(path, '/')) {
    if (part == "..") fields.reject(name, "free of \"..\"");
    if (!part.empty() && part != ".") plain.append("/").append(part);
  }
  return plain;
}

// AgentENV's fields. A drive without a source is our addition.
DriveOrder read_drive(const RequestFields& fields) {
  fields.allow_only({"driveID", "mountPath", "source", "subPath", "readOnly", "diskSizeMB"});
  const std::string id = fields.text("driveID", 255);
  if (id.find('/') != std::string::npos) fields.reject("driveID", "free of slashes");
  std::string path = fields.text("mountPath", 4000);
  if (path.empty() && !id.empty()) path = "/mnt/" + id;
  if (!path.starts_with('/')) fields.reject("mountPath", "an absolute path");
  DriveOrder drive{.path = read_plain_path(fields, "mountPath", path),
                   .image = fields.object("source").text("image", 4096),
                   .sub_path = read_plain_path(fields, "subPath", fields.text("subPath", 4000))};
  const auto is_under = [&](const char* folder) { return (drive.path + '/').starts_with(folder); };
  if (drive.path.empty() || std::ranges::any_of(std::array{"/proc/", "/sys/", "/dev/", "/run/"}, is_under))
    fields.reject("mountPath", "neither / nor within /proc, /sys, /dev or /run");

  const std::optional<int> size = fields.integer("diskSizeMB", 16, 1024 * 1024);
  const bool read_only = fields.flag("readOnly").value_or(!drive.image.empty());
  if (drive.image.empty() && (fields.has("source") || read_only || !drive.sub_path.empty() || !size))
    fields.reject("source.image", "given, except for an empty, writable drive, which needs diskSizeMB and no subPath");
  if (!read_only) drive.writable_mib = size.value_or(kDefaultDriveMib);
  return drive;
}

// E2B's SDK cannot send a field that it does not know, so the list may come as metadata.
DriveOrders read_drives(const RequestFields& request, const Labels& metadata) {
  const auto label = metadata.find(kDrivesKey);
  if (label != metadata.end() && request.has("attachedDrives"))
    request.reject("attachedDrives", "left out when the metadata has tercet.drives");
  DriveOrders drives;
  for (const RequestFields& fields :
       label == metadata.end()
           ? request.objects("attachedDrives", kMostDrives)
           : RequestFields::of_label(label->first, label->second).objects(kDrivesKey, kMostDrives)) {
    drives.push_back(read_drive(fields));
    if (std::ranges::count(drives, drives.back().path, &DriveOrder::path) > 1)
      fields.reject("mountPath", "different for each drive");
  }
  return drives;
}

void read_own_metadata(SandboxOptions& options) {
  for (const auto& [key, value] : options.metadata) {
    if (!key.starts_with("tercet.") || key == kDrivesKey) continue;
    const bool idle = key == "tercet.pause_when_idle";
    if (!idle && key != "tercet.snapshot_every")
      throw HttpError(
          400, "the metadata key " + key +
                   " is reserved; the server knows tercet.drives, tercet.pause_when_idle and tercet.snapshot_every");
    const auto seconds = parse_integer<int>(trim_space(value));
    if (!seconds || *seconds < 0) throw HttpError(400, "metadata." + key + " must be a whole number of seconds");
    (idle ? options.pause_when_idle : options.snapshot_every) = std::chrono::seconds(*seconds);
  }
}

}  // namespace

void SizeRequest::check(const Shape& shape) const {
  if (cpus.value_or(shape.cpus) == shape.cpus && memory_mib.value_or(shape.memory_mib) == shape.memory_mib) return;
  throw HttpError(400,
                  "cpuCount and memoryMB must be the template's own (" + std::to_string(shape.cpus) + " and " +
                      std::to_string(shape.memory_mib) +
                      "); make a template of another size with `tercet sandbox pull IMAGE --name --cpus --memory`",
                  "not_supported");
}

CreateRequest parse_create_request(std::string_view body, const ApiOptions& defaults) {
  const RequestFields fields(body);
  if (fields.has("mcp")) fields.refuse("mcp", "there is no MCP gateway; start MCP servers as commands");
  fields.refuse_if_used("volumeMounts", "there are no volumes");
  fields.object("iam").refuse_if_used("tokens", "there is no workload identity");

  SandboxOptions options;
  options.template_name = fields.text("templateID", 4096);
  if (options.template_name.empty()) fields.reject("templateID", "the name of a template, a snapshot or an image");
  options.metadata = fields.labels("metadata", kMaxMetadataBytes);
  options.environment = fields.labels("envVars", kMaxEnvironmentBytes);
  for (const auto& [name, value] : options.environment) {
    if (name.empty() || name.find('=') != std::string::npos || (name + value).find('\0') != std::string::npos)
      fields.reject("envVars", "free of NUL bytes, empty names and names with '='");
  }
  options.secure = fields.flag("secure").value_or(true);
  read_lifecycle(fields, options);
  options.pause_when_idle = defaults.pause_when_idle;
  options.snapshot_every = defaults.snapshot_every;
  read_own_metadata(options);
  DriveOrders drives = read_drives(fields, options.metadata);

  const RequestFields network = fields.object("network");
  network.refuse_if_used("httpsPorts", "the proxy speaks plain HTTP to guests");
  if (!network.flag("exposeLocalhostPorts").value_or(true))
    network.refuse("exposeLocalhostPorts", "the proxy reaches every port; set allowPublicTraffic to false instead");
  options.outbound = read_outbound(network, fields.flag("allow_internet_access"));
  options.public_traffic = network.flag("allowPublicTraffic").value_or(true);
  options.proxy_host_mask = network.text("maskRequestHost", 255);
  return {std::move(options), fields.seconds("timeout").value_or(kDefaultTimeout), read_size(fields),
          std::move(drives)};
}

ResumeRequest parse_resume_request(std::string_view body) {
  const RequestFields fields(body);
  return {fields.seconds("timeout").value_or(kDefaultTimeout), fields.flag("memory").value_or(true),
          fields.flag("autoPause"), read_size(fields)};
}

PauseRequest parse_pause_request(std::string_view body) {
  const RequestFields fields(body);
  return {fields.flag("memory").value_or(true), fields.flag("requireHealthyGuest").value_or(false)};
}

ForkRequest parse_fork_request(std::string_view body) {
  const RequestFields fields(body);
  return {fields.integer("count", 1, kMaxForks).value_or(1), fields.seconds("timeout").value_or(kDefaultTimeout)};
}

BuildRequest parse_build_request(std::string_view body, const Shape& defaults) {
  const RequestFields fields(body);
  BuildRequest request{without_default_tag(fields.text("name", 255)), fields.text("image", 4096),
                       read_shape(fields, defaults)};
  if (request.image.empty()) fields.reject("image", "the name of an image");
  if (request.name.empty()) request.name = request.image;
  return request;
}

BuildOrder parse_build_order(std::string_view body, const Shape& defaults) {
  const RequestFields fields(body);
  BuildOrder order{fields.text(fields.has("name") ? "name" : "alias", 257), fields.texts("tags"),
                   read_shape(fields, defaults), fields.integer("minFreeDiskMb", 0, 1 << 20).value_or(0)};
  if (order.name.empty()) fields.reject("name", "given");
  for (const auto& [name, size] : {std::pair{"maxCpuCount", order.shape.cpus}, {"maxMemoryMB", order.shape.memory_mib}})
    if (fields.integer(name, 1, 1 << 22).value_or(size) != size) fields.refuse(name, "a template has one size");
  order.shape.disk_mib += order.least_free_mib;
  return order;
}

Recipe parse_recipe(std::string_view body) {
  const RequestFields fields(body);
  const std::string dialect = fields.text("dialect", 255);
  if (!dialect.empty() && dialect != "e2b" && dialect != "docker") fields.reject("dialect", "e2b or docker");
  Recipe recipe{.dialect = dialect == "docker" ? Dialect::docker : Dialect::e2b,
                .image = fields.text("fromImage", 4096),
                .login = read_login(fields.object("fromImageRegistry")),
                .parent = fields.text("fromTemplate", 4096),
                .force = fields.flag("force").value_or(false),
                .start_command = fields.long_text("startCmd"),
                .ready_command = fields.long_text("readyCmd")};
  if (recipe.image.empty() == recipe.parent.empty()) fields.reject("fromImage", "given, or else fromTemplate");
  if (!recipe.start_command.empty() && recipe.ready_command.empty()) recipe.ready_command = "sleep 20";  // as on E2B
  std::size_t later_stages = 0;
  for (const RequestFields& step : fields.objects("steps", kMaxSteps)) {
    recipe.steps.push_back({step.text("type", 255), step.texts("args"), step.text("filesHash", 255),
                            step.long_text("text"), step.integer("fromStage", 0, kMaxSteps),
                            step.flag("force").value_or(false)});
    try {
      check_step(recipe.steps.back(), recipe.dialect, later_stages);
      if (recipe.steps.back().verb == "FROM") ++later_stages;
    } catch (const Error& error) {
      throw HttpError(400, "step " + std::to_string(recipe.steps.size()) + ": " + error.what());
    }
  }
  return recipe;
}

TagRequest parse_tag_request(std::string_view body, const char* target_field) {
  const RequestFields fields(body);
  TagRequest request{fields.text(target_field, 4096), fields.texts("tags")};
  if (request.target.empty() || request.tags.empty()) fields.reject(target_field, "given, and at least one of tags");
  return request;
}

std::chrono::seconds parse_timeout_request(std::string_view body) {
  const RequestFields fields(body);
  const auto timeout = fields.seconds("timeout");
  if (!timeout) fields.reject("timeout", "given, in seconds");
  return *timeout;
}

std::chrono::seconds parse_refresh_request(std::string_view body) {
  return std::max(RequestFields(body).seconds("duration").value_or(std::chrono::seconds(0)), std::chrono::seconds(15));
}

std::string parse_snapshot_request(std::string_view body) {
  const RequestFields fields(body);
  if (!fields.flag("memory").value_or(true)) fields.refuse("memory", "a snapshot always holds the memory too");
  return without_default_tag(fields.text("name", 255));
}

OutboundRules parse_network_request(std::string_view body) {
  const RequestFields fields(body);
  return read_outbound(fields, fields.flag("allow_internet_access"));
}

void parse_retention_request(std::string_view body) { refuse_retention(RequestFields(body)); }

}  // namespace tercet::sandbox
