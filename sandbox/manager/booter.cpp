#include "manager/booter.h"

#include <thread>

#include "common/error.h"
#include "guest/program.h"
#include "manager/guest_disk.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::seconds kBootLimit{120};
constexpr std::size_t kQuotedConsoleBytes = 1500;

}  // namespace

Booter::Booter(std::filesystem::path cache, LayerStore& store, Progress progress)
    : cache_(std::move(cache)), store_(store), progress_(std::move(progress)) {}

GuestSystem Booter::system() { return prepare_guest_system(cache_, guest_agent_program(), progress_); }

Snapshot Booter::with_modules(Snapshot disk) {
  const std::scoped_lock lock(mutex_);
  if (const std::filesystem::path source = system().modules_disk; source != modules_source_) {
    const std::filesystem::path copy = store_.scratch_path();
    const Layer removes_a_partial_copy(copy, 0);
    std::error_code failure;
    std::filesystem::copy_file(source, copy, std::filesystem::copy_options::overwrite_existing, failure);
    errno = failure.value();
    if (failure) throw_errno("copy " + source.string());
    modules_ = store_.import(copy);
    modules_->verify(0, modules_->size());  // so it stays whole here, even if a bucket drops its copy
    modules_source_ = source;
  }
  insert_modules(disk, modules_);
  return disk;
}

std::unique_ptr<Machine> Booter::boot(Hypervisor& hypervisor, const Snapshot& disk, GuestLink& link,
                                      const GuestIdentity& identity) {
  std::unique_ptr<Machine> machine = hypervisor.boot(system(), disk);
  link.attach(machine->connect_agent(), identity, GuestLink::Streams::reset);
  for (const Deadline deadline = Clock::now() + kBootLimit;;) {
    const Deadline next_look = Clock::now() + std::chrono::milliseconds(250);
    try {
      link.await_ready(next_look);
      return machine;
    } catch (const Error&) {
      std::optional<std::string> cause = machine->ending();
      if (!cause && Clock::now() > deadline) cause = "no answer in " + std::to_string(kBootLimit.count()) + " s";
      if (cause) {
        std::string console = machine->console();
        console.erase(0, console.size() - std::min(console.size(), kQuotedConsoleBytes));
        throw Error(Fault::unavailable, "the guest did not start: " + *cause + ". Its console ends:\n" + console);
      }
    }
    std::this_thread::sleep_until(next_look);
  }
}

}  // namespace tercet::sandbox
