#include "guest/usage.h"

#include <sys/vfs.h>

#include "common/fd.h"
#include "guest/text.h"

namespace tercet::sandbox::agent {

wire::Usage measure_usage() {
  wire::Usage usage;
  const auto take_count = [](std::string_view& text) {
    return parse_integer<std::uint64_t>(take_word(text)).value_or(0);
  };

  // "cpu", then user, nice, system, idle, iowait, irq, softirq and steal.
  const std::string times = read_file("/proc/stat");
  std::string_view rest = times;
  take_word(rest);
  for (int column = 0; column < 8; ++column) {
    const std::uint64_t ticks = take_count(rest);
    usage.cpu_total += ticks;
    if (column != 3 && column != 4) usage.cpu_busy += ticks;
  }

  const std::string memory = read_file("/proc/meminfo");
  const auto bytes_of = [&](std::string_view label) {
    std::string_view after = std::string_view(memory).substr(std::min(memory.find(label), memory.size()));
    take_word(after);
    return take_count(after) * 1024;
  };
  usage.memory_total = bytes_of("MemTotal:");
  usage.memory_used = usage.memory_total - bytes_of("MemAvailable:");
  usage.memory_cached = bytes_of("Cached:");

  struct statfs disk{};
  checked(statfs("/", &disk), "measure the disk");
  usage.disk_total = disk.f_blocks * disk.f_bsize;
  usage.disk_used = (disk.f_blocks - disk.f_bfree) * disk.f_bsize;
  return usage;
}

}  // namespace tercet::sandbox::agent
