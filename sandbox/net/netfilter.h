#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "net/addresses.h"
#include "net/netlink.h"

namespace tercet::sandbox {

// Applies nft's text as one transaction, in the calling thread's network namespace.
void load_ruleset(const std::string& text);

struct NftSet {
  int family;  // NFPROTO_*
  const char* table;
  const char* name;
};

// As its first packet had it.
struct TrackedFlow {
  Ipv4 source;
  Ipv4 destination;
  int protocol;
  std::uint32_t mark;
};

// What must be quicker than starting nft, in the network namespace that it was made in. Not thread-safe.
class Netfilter {
 public:
  Netfilter();

  std::set<std::string> tables();  // of the family ip
  // The chains at an NF_INET_* hook whose policy is to drop, each as "table/chain".
  std::vector<std::string> dropping_chains(int hook);

  void add(const NftSet& set, const std::vector<std::uint8_t>& elements);
  void replace(const NftSet& set, const std::vector<AddressRange>& ranges);  // at one instant
  bool has(const NftSet& set);
  void empty(const std::vector<NftSet>& sets);

  // These make connection tracking forget.
  void forget_flows();
  void forget_flows_marked(std::uint32_t mark);
  void forget_flows_from(Ipv4 source);
  void forget_flows_if(const std::function<bool(const TrackedFlow&)>& is_over);

 private:
  void commit(std::vector<NetlinkMessage> changes);
  void forget_listed(const NetlinkMessage& dump, const std::function<bool(const TrackedFlow&)>& is_over);

  Netlink socket_;
};

// Readable when anyone has changed nftables.
Fd watch_ruleset();

}  // namespace tercet::sandbox
