#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "api/api_options.h"
#include "cli/remote_process.h"
#include "cluster/fleet.h"
#include "manager/manager.h"

// The program's subcommands. Each prints its result, as JSON if `json` is set, and throws on failure.
namespace tercet::sandbox {

struct ServeArguments {
  std::string listen = "127.0.0.1:3000";
  std::optional<std::string> tls_certificates;
  std::string tls_key;
  ManagerOptions manager;
  ApiOptions api;
  std::optional<FleetOptions> fleet;
};

struct DrainArguments {
  std::string member;
  bool undo = false;
  bool no_wait = false;
};

struct RunArguments {
  std::string image;
  bool pull = false;
  ManagerOptions manager;
};

struct CreateArguments {
  std::string template_name = "base";
  Labels metadata;
  Labels environment;
  bool auto_pause = false;
  bool no_outbound = false;
  OutboundRules outbound;
  std::vector<std::string> drives;  // each as path=/data,image=NAME,subpath=FOLDER,size=MIB
};

struct TemplateArguments {
  std::string name;
  std::optional<int> cpus;  // unset: the server's default
  std::optional<int> memory_mib;
  std::optional<int> disk_mib;

  Json request() const;
};

struct PullArguments : TemplateArguments {
  std::string image;
};

struct BuildArguments : TemplateArguments {
  std::string context = ".";
  std::string dockerfile;  // empty: the one in the context
  std::string target;      // empty: the last stage
  Labels build_arguments;
  std::string start_command;
  std::string ready_command;
  bool no_cache = false;
};

std::string with_absolute_path(const std::string& image);  // since the server has another working folder

void serve_command(ServeArguments arguments, bool json);
// These two return the command's exit status.
int run_command(RunArguments arguments, const RemoteCommand& command, bool json);
int exec_command(const std::string& id, const RemoteCommand& command, bool json);
void copy_command(const std::string& source, const std::string& destination, const std::string& user, bool json);

void list_sandboxes_command(bool json);
void list_snapshots_command(bool json);
void list_templates_command(bool json);
void list_members_command(bool json);
void drain_command(const DrainArguments& arguments, bool json);
void create_command(const CreateArguments& arguments, int timeout, bool json);
void pause_command(const std::string& id, bool keep_memory, bool json);
void resume_command(const std::string& id, int timeout, bool json);
void fork_command(const std::string& id, int count, int timeout, bool json);
void snapshot_command(const std::string& id, const std::string& name, bool json);
void remove_command(const std::vector<std::string>& names, bool json);
void pull_command(const PullArguments& arguments, bool json);
void build_command(const BuildArguments& arguments, bool json);

}  // namespace tercet::sandbox
