#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "vm/hypervisor.h"

namespace tercet::sandbox {

// VMM processes that are started ahead, in the shapes most recently asked for. Thread-safe.
class SparePool {
 public:
  SparePool(Hypervisor& hypervisor, std::size_t size, const Shape& first_shape);
  ~SparePool();

  // While one of these lives, no spare is started: that would take the processor from a restore that someone waits for.
  class Restoring {
   public:
    explicit Restoring(SparePool& pool);
    Restoring(const Restoring&) = delete;
    Restoring& operator=(const Restoring&) = delete;
    ~Restoring();

   private:
    SparePool& pool_;
  };

  std::unique_ptr<Machine> take(const Shape& shape);  // starts one if none is ready
  std::size_t ready() const;

 private:
  struct Place {
    Shape shape;
    std::unique_ptr<Machine> machine;
  };

  std::unique_ptr<Machine> take_ready(const Shape& shape);
  void refill();

  Hypervisor& hypervisor_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Place> places_;  // the least recently used first
  int restoring_ = 0;
  Deadline quiet_at_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tercet::sandbox
