#pragma once

#include <sched.h>

#include <thread>

namespace tercet::sandbox {

// Those that this process may run on, which a service or a Ray node can have fewer of than its host.
inline unsigned usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : std::thread::hardware_concurrency();
}

}  // namespace tercet::sandbox
