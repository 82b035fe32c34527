#include "manager/vmm_gauge.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <string>
#include <utility>

#include "snapshot/layer.h"

namespace tercet::sandbox {
namespace {

constexpr int kYieldingNiceness = 15;

Fd open_in_proc(pid_t pid, const char* name, int flags) {
  return Fd(open(("/proc/" + std::to_string(pid) + '/' + name).c_str(), flags | O_CLOEXEC));
}

bool set_in_proc(pid_t pid, const char* name, int value) {
  const std::string text = std::to_string(value);
  return write(open_in_proc(pid, name, O_WRONLY).get(), text.data(), text.size()) > 0;
}

}  // namespace

VmmGauge::VmmGauge(pid_t pid) : pid_(pid), pages_(open_in_proc(pid, "statm", O_RDONLY)) {
  clock_getcpuclockid(pid, &clock_);
  if (!set_in_proc(pid, "oom_score_adj", 1000) && private_bytes() > 0)
    spdlog::warn("cannot make VMM {} the first to go if memory runs out", pid);
}

std::uint64_t VmmGauge::private_bytes() const {
  std::array<char, 160> text{};
  if (pread(pages_.get(), text.data(), text.size() - 1, 0) <= 0) return 0;
  std::uint64_t mapped = 0;
  std::uint64_t resident = 0;
  std::uint64_t from_files = 0;
  std::istringstream(text.data()) >> mapped >> resident >> from_files;
  return (resident - std::min(resident, from_files)) * kPageBytes;
}

std::chrono::milliseconds VmmGauge::processor_time_since_last_asked() {
  timespec time{};
  if (clock_ == 0 || clock_gettime(clock_, &time) < 0) return {};
  const std::chrono::milliseconds total(time.tv_sec * 1000 + time.tv_nsec / 1'000'000);
  return total - std::exchange(processor_time_, total);
}

void VmmGauge::set_yielding(bool yielding) {
  if (std::exchange(yielding_, yielding) == yielding || private_bytes() == 0) return;
  // A VMM leads a session, so the group is all of its threads. Many kernels share the processor out by session first.
  const int niceness = yielding ? kYieldingNiceness : getpriority(PRIO_PROCESS, 0);
  setpriority(PRIO_PGRP, pid_, niceness);
  // Without root, the kernel takes only ten of these a second.
  if (!set_in_proc(pid_, "autogroup", yielding ? kYieldingNiceness : 0) && errno == EAGAIN) yielding_ = !yielding;
}

}  // namespace tercet::sandbox
