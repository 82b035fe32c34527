#pragma once

#include <functional>
#include <memory>
#include <string>

#include "manager/services.h"
#include "protocol/guest_call.h"

namespace tercet::sandbox {

// Whoever waits for a build.
struct Onlooker {
  Progress progress = [](std::string_view) {};
  Progress output = [](std::string_view) {};  // of the guest's commands
  std::function<void()> check = [] {};        // throws to end the work
};

// A machine in which a template is made. It is no sandbox: nothing records it, and it ends with this object or with
// the server. One thread uses it at a time.
class Workbench {
 public:
  // Boots a disk, or goes on from saved memory.
  Workbench(Services& services, const Snapshot& snapshot, Onlooker onlooker = {});

  // These wait for as long as the guest lives and the onlooker lets them.
  GuestCall call(const wire::Request& request);
  void write(GuestCall& call, std::string_view bytes);
  wire::Reply reply(GuestCall& call);
  wire::Reply ask(const wire::Request& request);
  void run(const wire::Command& command, const ProcessDefaults& defaults);  // throws unless it succeeds

  StoredSnapshot save_disk();  // the guest runs on
  // Runs the source's start and ready commands, saves the whole guest, and notes the snapshot in `source`.
  StoredSnapshot finish(SourceRecord& source);

 private:
  class Process;

  Deadline check();  // returns when the next one is due
  void shed_memory();
  void start_up(const BuildMark& build, ProcessDefaults defaults);

  Services& services_;
  Onlooker onlooker_;
  GuestLink link_;
  std::unique_ptr<Admission::Tenancy> tenancy_;
  std::unique_ptr<Machine> machine_;
  Deadline next_check_;
};

wire::Command in_login_shell(const std::string& script);  // as the SDK runs it

}  // namespace tercet::sandbox
