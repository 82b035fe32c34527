#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/output.h"
#include "common/encoding.h"
#include "image/image_store.h"

namespace tercet::sandbox {
namespace {

struct Column {
  const char* title;
  const char* field;
};

std::string plain_text(const Json& value) { return value.is_string() ? value.get<std::string>() : dump_json(value); }

std::string cell_text(const Json& value) {
  if (!value.is_structured()) return plain_text(value);
  std::string text;
  for (const auto& [key, item] : value.items())
    text.append(text.empty() ? "" : ",").append(value.is_object() ? key + '=' : "").append(plain_text(item));
  return text;
}

void print_list(const std::string& path, const std::vector<Column>& columns, bool json) {
  Client client(Endpoint::from_environment());
  Json items = Json::array();
  std::string token;
  do {
    for (Json& item : client.control("GET", path + "?nextToken=" + percent_encode(token)))
      items.push_back(std::move(item));
    token = client.answer_header("X-Next-Token");
  } while (!token.empty());
  if (json) {
    print_json(items);
    return;
  }
  std::vector<std::vector<std::string>> rows(items.size() + 1);
  for (const auto& [title, field] : columns) {
    rows[0].emplace_back(title);
    for (std::size_t index = 0; index < items.size(); ++index) {
      std::string text = cell_text(items[index].value(field, Json("")));
      if (std::string_view(field).ends_with("At")) text = text.substr(0, 19) + 'Z';
      rows[index + 1].push_back(std::move(text));
    }
  }
  print_table(rows);
}

void print_result(const Json& result, const char* id_field, bool json) {
  print_line(json ? dump_json(result) : plain_text(result.at(id_field)));
}

Json post_to_server(const std::string& path, const Json& body) {
  return Client(Endpoint::from_environment()).control("POST", path, body);
}

bool delete_if_there(Client& client, const std::string& path) {
  try {
    client.control("DELETE", path);
    return true;
  } catch (const HttpError& error) {
    if (error.status() != 404) throw;
    return false;
  }
}

Json drive_request(const std::string& fields) {
  Json drive = Json::object();
  for (const std::string_view field : split_text(fields, ',')) {
    const std::string_view name = field.substr(0, field.find('='));
    const std::string value(field.substr(std::min(name.size() + 1, field.size())));
    if (name == "path")
      drive["mountPath"] = value;
    else if (name == "image")
      drive["source"]["image"] = with_absolute_path(value);
    else if (name == "subpath")
      drive["subPath"] = value;
    else if (const auto size = parse_integer(value); name == "size" && size)
      drive.update({{"diskSizeMB", *size}, {"readOnly", false}});
    else
      throw Error(Fault::invalid,
                  "--drive takes path=FOLDER, image=NAME, subpath=FOLDER and size=MIB, not " + std::string(field));
  }
  return drive;
}

}  // namespace

std::string with_absolute_path(const std::string& image) {
  if (!is_local_image(image)) return image;
  const std::size_t colon = image.find(':');
  const std::size_t start = is_local_image(image.substr(0, colon)) ? 0 : colon + 1;  // after a prefix such as oci:
  return image.substr(0, start) + std::filesystem::absolute(image.substr(start)).lexically_normal().string();
}

Json TemplateArguments::request() const {
  Json fields = {{"name", name}};
  if (cpus) fields["cpuCount"] = *cpus;
  if (memory_mib) fields["memoryMB"] = *memory_mib;
  if (disk_mib) fields["diskSizeMB"] = *disk_mib;
  return fields;
}

void list_sandboxes_command(bool json) {
  print_list("/v2/sandboxes",
             {{"ID", "sandboxID"},
              {"STATE", "state"},
              {"TEMPLATE", "alias"},
              {"STARTED", "startedAt"},
              {"ENDS", "endAt"},
              {"METADATA", "metadata"}},
             json);
}

void list_snapshots_command(bool json) {
  print_list("/snapshots",
             {{"ID", "snapshotID"}, {"NAME", "names"}, {"SANDBOX", "sandboxID"}, {"CREATED", "createdAt"}}, json);
}

void list_members_command(bool json) {
  print_list("/tercet/members",
             {{"ID", "memberID"},
              {"HOST", "name"},
              {"URL", "url"},
              {"STATE", "state"},
              {"RUNNING", "running"},
              {"PAUSED", "paused"},
              {"BUILDS", "builds"},
              {"FREE MiB", "freeMemoryMB"},
              {"TROUBLE", "trouble"}},
             json);
}

void list_templates_command(bool json) {
  print_list("/v2/templates",
             {{"ID", "templateID"},
              {"NAME", "names"},
              {"IMAGE", "image"},
              {"CPUS", "cpuCount"},
              {"MEMORY", "memoryMB"},
              {"DISK", "diskSizeMB"},
              {"CREATED", "createdAt"}},
             json);
}

void create_command(const CreateArguments& arguments, int timeout, bool json) {
  Json request = {{"templateID", with_absolute_path(arguments.template_name)},
                  {"timeout", timeout},
                  {"metadata", arguments.metadata},
                  {"envVars", arguments.environment},
                  {"autoPause", arguments.auto_pause}};
  request["autoResume"]["enabled"] = arguments.auto_pause;
  if (arguments.no_outbound) request["allow_internet_access"] = false;
  request["network"] = {{"allowOut", arguments.outbound.allow}, {"denyOut", arguments.outbound.deny}};
  for (const std::string& drive : arguments.drives) request["attachedDrives"].push_back(drive_request(drive));
  print_result(post_to_server("/v2/sandboxes", request), "sandboxID", json);
}

void pause_command(const std::string& id, bool keep_memory, bool json) {
  Client client(Endpoint::from_environment());
  try {
    client.control("POST", sandbox_path(id) + "/pause", {{"memory", keep_memory}});
  } catch (const HttpError& error) {
    if (error.status() != 409) throw;  // it was paused already
  }
  print_result(client.control("GET", sandbox_path(id)), "sandboxID", json);
}

void resume_command(const std::string& id, int timeout, bool json) {
  Client client(Endpoint::from_environment());
  client.control("POST", sandbox_path(id) + "/connect", {{"timeout", timeout}});
  print_result(client.control("GET", sandbox_path(id)), "sandboxID", json);
}

void fork_command(const std::string& id, int count, int timeout, bool json) {
  Json forks = Json::array();
  std::string failure;
  for (const Json& outcome : post_to_server(sandbox_path(id) + "/fork", {{"count", count}, {"timeout", timeout}})) {
    if (outcome.contains("sandbox"))
      forks.push_back(outcome.at("sandbox"));
    else
      failure = outcome.at("error").at("message");
  }
  if (json) {
    print_json(forks);
  } else {
    for (const Json& fork : forks) print_result(fork, "sandboxID", false);
  }
  if (!failure.empty())
    throw Error(Fault::unavailable, "only " + std::to_string(forks.size()) + " of the forks started: " + failure);
}

void snapshot_command(const std::string& id, const std::string& name, bool json) {
  print_result(post_to_server(sandbox_path(id) + "/snapshots", {{"name", name}}), "snapshotID", json);
}

void remove_command(const std::vector<std::string>& names, bool json) {
  Client client(Endpoint::from_environment());
  Json removed = Json::array();
  std::string missing;
  for (const std::string& name : names) {
    if (!delete_if_there(client, sandbox_path(name)) && !delete_if_there(client, "/templates/" + percent_encode(name)))
      missing.append(missing.empty() ? "" : ", ").append(name);
    else if (json)
      removed.push_back(name);
    else
      print_line(name);
  }
  if (json) print_json(removed);
  if (!missing.empty()) throw Error(Fault::not_found, "there is no sandbox, snapshot or template called " + missing);
}

void pull_command(const PullArguments& arguments, bool json) {
  Json request = arguments.request();
  request["image"] = with_absolute_path(arguments.image);

  Client client(Endpoint::from_environment());
  Transfer transfer = client.control_transfer("POST", "/tercet/templates");
  transfer.body = dump_json(request);
  std::string pending;
  Json built;
  transfer.on_bytes = [&](std::string_view bytes) {
    pending += bytes;
    for (auto end = pending.find('\n'); end != std::string::npos; end = pending.find('\n')) {
      const Json line = parse_json(pending.substr(0, end));
      pending.erase(0, end + 1);
      if (line.contains("error")) throw Error(Fault::unavailable, line.at("error").at("message"));
      if (line.contains("template")) built = line.at("template");
      if (line.contains("progress")) std::cerr << printable(plain_text(line.at("progress"))) + '\n';
    }
  };
  client.perform(transfer);
  print_result(built, "templateID", json);
}

}  // namespace tercet::sandbox
