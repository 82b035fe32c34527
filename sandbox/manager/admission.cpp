#include "manager/admission.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <vector>

#include "common/error.h"
#include "os/cores.h"
#include "os/nap.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::milliseconds kMeasureInterval{100};
constexpr std::chrono::milliseconds kWaiterInterval{250};
constexpr std::chrono::seconds kNewcomerTime{2};  // a guest's first command comes at once, and makes it grow
constexpr std::chrono::seconds kLongestStart{5};  // past this, a guest that hangs no longer keeps others waiting
constexpr std::chrono::milliseconds kIdleInASecond{20};
constexpr std::uint64_t kRestoredBytes = 32 * kMiB;
constexpr std::uint64_t kBootedBytes = 160 * kMiB;
constexpr int kRepeatsBySdks = 4;

// For the server itself, spare machines, the kernel's tables, and guests that grow between two looks.
std::uint64_t host_reserve(std::uint64_t total) { return std::min(total / 4, std::max(total / 32, 256 * kMiB)); }

std::uint64_t budget_within(std::uint64_t asked, std::uint64_t total) {
  const std::uint64_t most = total - host_reserve(total);
  if (asked > most) spdlog::warn("the memory budget is {} MiB, which is all that this host can spare", most / kMiB);
  return asked == 0 ? most : std::min(asked, most);
}

}  // namespace

Admission::Tenancy::Tenancy(Admission& admission, const Arrival& arrival)
    : admission_(admission), expected_(admission.expected_of(arrival)), memory_{.evictable = arrival.evictable} {}

Admission::Tenancy::~Tenancy() {
  const std::scoped_lock lock(admission_.mutex_);
  if (!entry_) return;
  admission_.tenants_.erase(*entry_);
  admission_.admit_waiters();
}

std::uint64_t Admission::Tenancy::charge(Deadline now) const {
  return gauge_ && now - since_ > kNewcomerTime ? memory_.bytes : std::max(memory_.bytes, expected_);
}

void Admission::Tenancy::move_in(pid_t vmm) {
  VmmGauge gauge(vmm);
  const std::uint64_t bytes = gauge.private_bytes();
  const std::scoped_lock lock(admission_.mutex_);
  gauge_ = std::move(gauge);
  since_ = Clock::now();
  memory_.bytes = memory_.previous = bytes;
  memory_.floor = std::min(bytes, kRestoredBytes);  // one that has booted, or is adopted, has more to shed
  admission_.admit_waiters();
}

Relief Admission::Tenancy::relief() const {
  const std::scoped_lock lock(admission_.mutex_);
  return memory_.relief;
}

bool Admission::Tenancy::held() const {
  const std::scoped_lock lock(admission_.mutex_);
  return memory_.held;
}

void Admission::Tenancy::has_shed() {
  const std::scoped_lock lock(admission_.mutex_);
  if (gauge_) memory_.bytes = memory_.floor = gauge_->private_bytes();
  memory_.relief = Relief::none;
}

Admission::Admission(std::uint64_t budget_bytes, std::chrono::seconds wait, HostMemory host)
    : host_(std::move(host)),
      budget_(budget_within(budget_bytes, host_.read().total)),
      wait_(wait),
      cores_(usable_cores()) {
  measure_memory(host_.read());
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

// A guest of any size can start on an empty server, since it takes only what it touches.
std::uint64_t Admission::expected_of(const Arrival& arrival) const {
  return std::min((arrival.boots ? kBootedBytes : kRestoredBytes) + arrival.shape.memory_mib * kMiB / 32, budget_ / 2);
}

std::uint64_t Admission::line_for(bool returns) const {
  return limit_ / 100 * (returns ? kReturnPercent : kAdmitPercent);
}

std::uint64_t Admission::free_for(bool returns) const {
  std::uint64_t promised = charged_;
  for (const Waiter* waiter : queue_) {
    if (returns && !waiter->returns) break;
    promised += waiter->tenancy.expected_;
  }
  return line_for(returns) - std::min(line_for(returns), promised);
}

bool Admission::has_room(const Arrival& arrival) const {
  const std::scoped_lock lock(mutex_);
  return free_for(arrival.returns) >= expected_of(arrival);
}

bool Admission::may_return(const Shape& shape, bool awaited) {
  if (has_room({.shape = shape, .returns = true})) return true;
  const std::scoped_lock lock(mutex_);
  if (awaited) {
    owed_ = expected_of({shape});
    owed_until_ = Clock::now() + 3 * kMeasureInterval;
  }
  return false;
}

Admission::Status Admission::status() const {
  const std::scoped_lock lock(mutex_);
  Status status{.budget = budget_, .free = free_for(false), .waiting = queue_.size()};
  for (const Tenancy* tenant : tenants_) status.used += tenant->memory_.bytes;
  return status;
}

void Admission::enrol(Tenancy& tenancy) {
  tenancy.entry_ = tenants_.insert(tenants_.end(), &tenancy);
  tenancy.since_ = Clock::now();
  charged_ += tenancy.expected_;
}

void Admission::admit_waiters() {
  const Deadline now = Clock::now();
  unsigned starting = 0;
  charged_ = lacking_ = 0;
  for (const Tenancy* tenant : tenants_) {
    charged_ += tenant->charge(now);
    if (!tenant->gauge_ && now - tenant->since_ < kLongestStart) ++starting;
  }
  for (; !queue_.empty(); ++starting) {
    Waiter& first = *queue_.front();
    const std::uint64_t after = charged_ + first.tenancy.expected_;
    lacking_ = after - std::min(after, line_for(first.returns));
    // Starts that shared the cores more thinly would all finish late, and none sooner.
    if (lacking_ > 0 || starting >= 2 * cores_) return;
    enrol(first.tenancy);
    first.admitted.notify_one();
    queue_.pop_front();
  }
}

std::unique_ptr<Admission::Tenancy> Admission::enter(const Arrival& arrival, const std::function<void()>& check) {
  auto tenancy = std::make_unique<Tenancy>(*this, arrival);
  Deadline deadline = Clock::now();
  if (arrival.patience != Patience::none) deadline += wait_ * (arrival.patience == Patience::full ? kRepeatsBySdks : 1);

  Waiter waiter{*tenancy, arrival.returns};
  std::unique_lock lock(mutex_);
  const auto is_new = [](const Waiter* other) { return !other->returns; };
  queue_.insert(arrival.returns ? std::ranges::find_if(queue_, is_new) : queue_.end(), &waiter);
  admit_waiters();
  try {
    while (!tenancy->entry_) {
      if (lacking_ > 0 && Clock::now() >= deadline)
        throw Error(Fault::busy, "the server has no memory for another guest: those that run take " +
                                     std::to_string(charged_ / kMiB) + " MiB, and new ones start below " +
                                     std::to_string(line_for(arrival.returns) / kMiB) +
                                     " MiB. Try again, or pause or kill a sandbox");
      if (waiter.admitted.wait_for(lock, kWaiterInterval) == std::cv_status::no_timeout) continue;
      lock.unlock();
      check();
      lock.lock();
    }
  } catch (...) {
    if (!lock) lock.lock();
    queue_.remove(&waiter);
    admit_waiters();
    throw;
  }
  return tenancy;
}

std::unique_ptr<Admission::Tenancy> Admission::adopt(const Shape& shape, pid_t vmm) {
  auto tenancy = std::make_unique<Tenancy>(*this, Arrival{shape});
  {
    const std::scoped_lock lock(mutex_);
    enrol(*tenancy);
  }
  tenancy->move_in(vmm);
  return tenancy;
}

void Admission::measure_memory(const HostMemory::Reading& host) {
  const std::scoped_lock lock(mutex_);
  std::vector<MemoryUse*> guests;
  std::uint64_t within_reach = host.available;
  for (Tenancy* tenant : tenants_) {
    if (!tenant->gauge_) continue;
    MemoryUse& use = *guests.emplace_back(&tenant->memory_);
    use.previous = std::exchange(use.bytes, tenant->gauge_->private_bytes());
    use.floor = std::min(use.floor, use.bytes);
    use.idle =
        Clock::now() - tenant->since_ > kNewcomerTime && !use.held && tenant->processor_.last_second < kIdleInASecond;
    within_reach += use.bytes;
  }
  limit_ = std::min(budget_, within_reach - std::min(within_reach, host_reserve(host.total)));
  admit_waiters();
  Shortage shortage{lacking_, lacking_ > 0 && queue_.front()->returns};
  if (Clock::now() < owed_until_ && charged_ + owed_ > line_for(true))
    shortage = {charged_ + owed_ - line_for(true), true};
  plan_relief(guests, limit_, shortage);
}

void Admission::share_processor() {
  const std::scoped_lock lock(mutex_);
  std::vector<ProcessorUse*> guests;
  for (Tenancy* tenant : tenants_)
    if (tenant->gauge_)
      guests.emplace_back(&tenant->processor_)->last_second = tenant->gauge_->processor_time_since_last_asked();
  plan_priorities(guests, cores_);
  for (Tenancy* tenant : tenants_)
    if (tenant->gauge_) tenant->gauge_->set_yielding(tenant->processor_.yields);
}

void Admission::watch(const std::stop_token& stop) {
  for (std::uint64_t look = 1; nap(stop, kMeasureInterval); ++look) {
    try {
      measure_memory(host_.read());
      if (look % (std::chrono::seconds(1) / kMeasureInterval) == 0) share_processor();
    } catch (const std::exception& error) {
      spdlog::error("cannot measure the host's memory: {}", error.what());
    }
  }
}

}  // namespace tercet::sandbox
