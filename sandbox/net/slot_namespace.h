#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/fd.h"
#include "net/name_gate.h"
#include "net/netfilter.h"
#include "net/network.h"

namespace tercet::sandbox {

std::string host_link_name(int slot);

// Runs `work` on a thread that is in the network namespace, or in a new one for -1, and passes on what it throws.
void in_network_namespace(int network_namespace, const std::function<void()>& work);
Fd current_network_namespace();

// One slot's network namespace: the tap, the veth to the host, and the rules between them. The kernel removes it all
// once neither this object nor a VMM holds it.
class SlotNamespace {
 public:
  // Takes the first of `next_number`'s numbers that no link on the host has.
  SlotNamespace(std::uint32_t group, const std::function<int()>& next_number);
  // The one that a VMM runs in.
  SlotNamespace(std::uint32_t group, int number, int vmm_pid);

  void lend_tap(unsigned account);  // until the next wipe()
  int number() const { return number_; }
  NetworkPlug plug() const { return {.network_namespace = namespace_.get(), .tap = tap_.get()}; }
  bool adopted() const { return !tap_ && !tap_lent_; }
  void set_policy(const OutboundPolicy& policy);
  // Leaves nothing of the last guest, here or on the host.
  void wipe();

 private:
  void set_outbound(bool allowed);
  void narrow_to(const OutboundPolicy& policy);
  void reset_tap();

  int number_ = 0;
  Fd namespace_;
  Fd tap_;
  bool tap_lent_ = false;
  std::unique_ptr<Netfilter> netfilter_;
  std::mutex mutex_;
  std::optional<bool> outbound_;  // unknown after an adoption
  bool narrowed_ = false;         // whether the sets of refused addresses and gated protocols may have elements
  std::unique_ptr<NameGate> gate_;
  std::uint64_t packets_at_last_wipe_ = 0;
};

}  // namespace tercet::sandbox
