#pragma once

#include <sys/types.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "manager/host_memory.h"
#include "manager/pressure.h"
#include "manager/vmm_gauge.h"

namespace tercet::sandbox {

// How long a guest may wait for memory.
enum class Patience : std::uint8_t {
  none,
  brief,  // the SDKs send a control request up to four times
  full,   // for what nobody repeats: four times as long
};

struct Arrival {
  Shape shape;
  Patience patience = Patience::brief;
  bool boots = false;
  bool returns = false;  // to its user it is running already, so it goes first
  bool evictable = true;
};

// Keeps the guests within the host's memory. It lets them in, in order and a few at a time, while there is room;
// measures what they then take; and says which must give some back. It knows a VMM only as a process. Thread-safe.
class Admission {
 public:
  // A budget of 0 is all that the host can spare.
  Admission(std::uint64_t budget_bytes, std::chrono::seconds wait, HostMemory host = HostMemory());

  // One guest's place. It must not outlive its Admission.
  class Tenancy {
   public:
    Tenancy(Admission& admission, const Arrival& arrival);
    Tenancy(const Tenancy&) = delete;
    Tenancy& operator=(const Tenancy&) = delete;
    ~Tenancy();

    void move_in(pid_t vmm);  // once its guest runs, which lets the next one start
    Relief relief() const;
    bool held() const;
    void has_shed();

   private:
    friend class Admission;
    std::uint64_t charge(Deadline now) const;

    Admission& admission_;
    const std::uint64_t expected_;
    std::optional<std::list<Tenancy*>::iterator> entry_;
    Deadline since_;  // admitted, and then moved in
    std::optional<VmmGauge> gauge_;
    MemoryUse memory_;
    ProcessorUse processor_;
  };

  // Fault::busy if its patience runs out while memory is short. `check` is called meanwhile, and throws to give up.
  std::unique_ptr<Tenancy> enter(const Arrival& arrival, const std::function<void()>& check = [] {});
  std::unique_ptr<Tenancy> adopt(const Shape& shape, pid_t vmm);  // whether or not there is room
  bool has_room(const Arrival& arrival) const;
  // For an evicted guest that cannot wait in enter(). If it is `awaited`, room is made for as long as it keeps asking.
  bool may_return(const Shape& shape, bool awaited);

  struct Status {
    std::uint64_t budget = 0;
    std::uint64_t used = 0;
    std::uint64_t free = 0;  // for new guests, after those that wait
    std::size_t waiting = 0;
  };
  Status status() const;

 private:
  struct Waiter {
    Tenancy& tenancy;
    bool returns;
    std::condition_variable admitted;
  };

  std::uint64_t expected_of(const Arrival& arrival) const;
  std::uint64_t line_for(bool returns) const;
  std::uint64_t free_for(bool returns) const;
  void enrol(Tenancy& tenancy);
  void admit_waiters();
  void measure_memory(const HostMemory::Reading& host);
  void share_processor();
  void watch(const std::stop_token& stop);

  const HostMemory host_;
  const std::uint64_t budget_;
  const std::chrono::seconds wait_;
  const unsigned cores_;

  mutable std::mutex mutex_;  // also guards every tenancy
  std::list<Tenancy*> tenants_;
  std::list<Waiter*> queue_;
  std::uint64_t limit_ = 0;    // the budget, or less while others use the host's memory
  std::uint64_t charged_ = 0;  // what tenants take, or are about to
  std::uint64_t lacking_ = 0;  // for the first in the queue
  std::uint64_t owed_ = 0;     // to a guest that has asked to return
  Deadline owed_until_;
  std::jthread watcher_;
};

}  // namespace tercet::sandbox
