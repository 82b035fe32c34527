#include "manager/spare_pool.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace tercet::sandbox {
namespace {

constexpr std::chrono::milliseconds kQuietAfterRestore{100};  // a restored guest's first request comes at once
constexpr std::chrono::seconds kQuietAfterFailure{10};

// A VMM does not depend on its disk's size.
Shape without_disk(Shape shape) {
  shape.disk_mib = 0;
  return shape;
}

}  // namespace

SparePool::SparePool(Hypervisor& hypervisor, std::size_t size, const Shape& first_shape)
    : hypervisor_(hypervisor), places_(size) {
  for (Place& place : places_) place.shape = without_disk(first_shape);
  thread_ = std::thread([this] { refill(); });
}

SparePool::~SparePool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

SparePool::Restoring::Restoring(SparePool& pool) : pool_(pool) {
  const std::scoped_lock lock(pool_.mutex_);
  ++pool_.restoring_;
}

SparePool::Restoring::~Restoring() {
  const std::scoped_lock lock(pool_.mutex_);
  --pool_.restoring_;
  pool_.quiet_at_ = Clock::now() + kQuietAfterRestore;
  pool_.changed_.notify_all();
}

std::unique_ptr<Machine> SparePool::take_ready(const Shape& shape) {
  std::unique_ptr<Machine> evicted;
  const std::scoped_lock lock(mutex_);
  if (places_.empty()) return nullptr;
  std::unique_ptr<Machine> taken;
  const auto found =
      std::ranges::find_if(places_, [&](const Place& place) { return place.machine && place.shape == shape; });
  if (found != places_.end()) {
    taken = std::move(found->machine);
    places_.erase(found);
  } else {
    evicted = std::move(places_.front().machine);
    places_.pop_front();
  }
  places_.push_back({shape});
  changed_.notify_all();
  return taken;
}

std::unique_ptr<Machine> SparePool::take(const Shape& shape) {
  while (std::unique_ptr<Machine> spare = take_ready(without_disk(shape)))
    if (!spare->ending()) return spare;
  return hypervisor_.prepare(shape);
}

std::size_t SparePool::ready() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(places_, [](const Place& place) { return place.machine != nullptr; });
}

void SparePool::refill() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto empty = std::ranges::find_if(places_, [](const Place& place) { return !place.machine; });
    if (empty == places_.end() || restoring_ > 0) {
      changed_.wait(lock);
      continue;
    }
    if (Clock::now() < quiet_at_) {
      changed_.wait_until(lock, Deadline(quiet_at_));
      continue;
    }
    const Shape shape = empty->shape;
    lock.unlock();
    std::unique_ptr<Machine> machine;
    try {
      machine = hypervisor_.prepare(shape);
    } catch (const std::exception& error) {
      spdlog::warn("cannot start a spare machine: {}", error.what());
    }
    lock.lock();
    if (!machine) quiet_at_ = Clock::now() + kQuietAfterFailure;
    const auto waiting =
        std::ranges::find_if(places_, [&](const Place& place) { return !place.machine && place.shape == shape; });
    if (waiting != places_.end()) waiting->machine = std::move(machine);
  }
}

}  // namespace tercet::sandbox
