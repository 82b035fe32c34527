#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>
#include <vector>

#include "cpu/cpu.h"

namespace tercet::ep::cpu {
namespace {

void announce(const Barrier& barrier, std::uint32_t number, std::uint32_t tag) {
  for (int peer = 0; peer < barrier.ranks; ++peer) {
    std::atomic_ref(barrier.mailbox(peer, barrier.rank, number)).store(arrival(number, tag));
    if (peer == barrier.rank) continue;
    std::uint32_t& doorbell = barrier.headers[peer]->doorbell;
    ++std::atomic_ref(doorbell);
    syscall(SYS_futex, &doorbell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

std::vector<std::uint64_t> read_arrivals(const Barrier& barrier) {
  std::vector<std::uint64_t> arrivals(barrier.ranks);
  for (int peer = 0; peer < barrier.ranks; ++peer) {
    arrivals[peer] = std::atomic_ref(barrier.mailbox(barrier.rank, peer, barrier.own().barriers)).load();
  }
  return arrivals;
}

}  // namespace

void arrive(const Barrier& barrier) {
  const std::uint32_t number = ++barrier.own().barriers;
  if (barrier.tag == kRefusalTag) barrier.own().notes[number % 2] = barrier.note;
  announce(barrier, number, barrier.full_tag());
}

bool wait_for_peers(const Barrier& barrier) {
  using std::chrono::steady_clock;
  const auto deadline = steady_clock::now() + std::chrono::nanoseconds(barrier.timeout_ns);
  const std::uint32_t number = barrier.own().barriers;
  std::uint32_t& doorbell = barrier.own().doorbell;
  for (;;) {
    const std::uint32_t rings = std::atomic_ref(doorbell).load();
    const std::vector<std::uint64_t> arrivals = read_arrivals(barrier);
    if (std::ranges::all_of(arrivals, [&](std::uint64_t word) { return number_of(word) == number; }) ||
        std::ranges::count(arrivals, arrival(number, kFarewellTag)) > 0) {
      return true;
    }
    const std::int64_t left = std::chrono::nanoseconds(deadline - steady_clock::now()).count();
    if (left <= 0) return false;
    const timespec patience{.tv_sec = left / std::nano::den, .tv_nsec = left % std::nano::den};
    syscall(SYS_futex, &doorbell, FUTEX_WAIT, rings, &patience, nullptr, 0);
  }
}

void conclude(const Barrier& barrier) {
  const std::uint32_t number = barrier.own().barriers;
  barrier.report->fault = judge(barrier, number, read_arrivals(barrier).data());
  if (barrier.report->fault == Fault::missing) announce(barrier, number + 1, kFarewellTag);
}

}  // namespace tercet::ep::cpu
