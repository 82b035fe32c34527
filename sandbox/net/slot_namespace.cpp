#include "net/slot_namespace.h"

#include <fcntl.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <linux/if_tun.h>
#include <linux/netfilter.h>

#include <cstring>
#include <future>

#include "common/error.h"
#include "net/links.h"
#include "net/rulesets.h"

namespace tercet::sandbox {
namespace {

// The same in every slot, since a restored guest remembers its gateway's.
constexpr MacAddress kTapMac{0x52, 0x55, 198, 18, 0, 1};
constexpr MacAddress kUplinkMac{0x52, 0x55, 198, 19, 0, 0};
constexpr MacAddress kHostLinkMac{0x52, 0x55, 198, 19, 0, 1};
constexpr int kPlainVnetHeaderBytes = 10;

constexpr NftSet kOutboundProtocols{NFPROTO_IPV4, "slot", "outbound"};
constexpr NftSet kRefusedAddresses{NFPROTO_IPV4, "slot", "refused"};
constexpr NftSet kGatedProtocols{NFPROTO_IPV4, "slot", "gated"};
constexpr NftSet kIpSenders{NFPROTO_IPV4, "slot", "senders"};
constexpr NftSet kArpSenders{NFPROTO_ARP, "slot", "senders"};

void disable_ipv6(const std::string& link) {
  if (std::filesystem::exists("/proc/sys/net/ipv6")) set_network_setting("ipv6/conf/" + link + "/disable_ipv6", 1);
}

Fd create_tap() {
  Fd tap = open_file("/dev/net/tun", O_RDWR | O_NONBLOCK);
  ifreq request{};
  std::string_view(kTapName).copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  checked(ioctl(tap.get(), TUNSETIFF, &request), "create a tap device");
  return tap;
}

void configure_host_link(Links& host, int number) {
  const std::string name = host_link_name(number);
  const int index = host.get(name).index;
  disable_ipv6(name);
  set_network_setting("ipv4/conf/" + name + "/forwarding", 1);
  set_network_setting("ipv4/conf/" + name + "/route_localnet", 1);  // for services that listen only on the loopback
  host.bring_up(index);
  host.add_address(index, kSlotGateway, {slot_address(number), 32});
  host.add_neighbour(index, slot_address(number), kUplinkMac);
}

void configure_slot(int number) {
  load_ruleset(slot_ruleset());
  // A connection from before a restore is refused, rather than picked up; a live one is never taken for such.
  set_network_setting("netfilter/nf_conntrack_tcp_loose", 0);
  set_network_setting("netfilter/nf_conntrack_tcp_be_liberal", 1);
  set_network_setting("ipv4/icmp_ratemask", 0);  // every refusal is answered
  set_network_setting("ipv4/ip_forward", 1);
  Links links;
  const int tap = links.get(kTapName).index;
  links.bring_up(tap);
  links.add_address(tap, kGuestGateway, kGuestSubnet);
  links.add_address(tap, kGuestResolver, kGuestSubnet);
  const int uplink = links.get(kUplinkName).index;
  links.bring_up(uplink);
  links.add_address(uplink, slot_address(number), {kSlotGateway, 32});
  links.add_neighbour(uplink, kSlotGateway, kHostLinkMac);
  links.add_default_route(kSlotGateway);
}

}  // namespace

std::string host_link_name(int slot) { return kHostLinkPrefix + std::to_string(slot); }

void in_network_namespace(int network_namespace, const std::function<void()>& work) {
  std::async(std::launch::async, [&] {
    if (network_namespace < 0)
      checked(unshare(CLONE_NEWNET), "create a network namespace");
    else
      checked(setns(network_namespace, CLONE_NEWNET), "enter a network namespace");
    work();
  }).get();
}

Fd current_network_namespace() { return open_file("/proc/thread-self/ns/net", O_RDONLY); }

SlotNamespace::SlotNamespace(std::uint32_t group, const std::function<int()>& next_number) : outbound_(false) {
  Links host;
  in_network_namespace(-1, [&] {
    namespace_ = current_network_namespace();
    netfilter_ = std::make_unique<Netfilter>();
    disable_ipv6("default");
    tap_ = create_tap();
    reset_tap();
    for (int attempt = 0;; ++attempt) {
      if (attempt == kSlotCount) throw Error(Fault::unavailable, "every network slot of this host is in use");
      number_ = next_number();
      if (host.add({host_link_name(number_), group, kHostLinkMac, kUplinkName, kUplinkMac, namespace_.get()})) break;
    }
    configure_slot(number_);
  });
  configure_host_link(host, number_);
}

SlotNamespace::SlotNamespace(std::uint32_t group, int number, int vmm_pid)
    : number_(number),
      namespace_(open_file("/proc/" + std::to_string(vmm_pid) + "/ns/net", O_RDONLY)),
      narrowed_(true) {
  const auto link = Links().find(host_link_name(number));
  bool connected = false;
  in_network_namespace(namespace_.get(), [&] {
    const auto uplink = Links().find(kUplinkName);
    connected = link && link->group == group && uplink && uplink->peer_index == link->index;
    netfilter_ = std::make_unique<Netfilter>();
    if (connected && !netfilter_->has(kRefusedAddresses)) load_ruleset(slot_upgrade_ruleset());
  });
  if (!connected)
    throw Error(Fault::not_found, "process " + std::to_string(vmm_pid) + " is not in this server's network slot " +
                                      std::to_string(number));
}

// At no step is anything open that neither the old rules nor the new allow.
void SlotNamespace::set_policy(const OutboundPolicy& policy) {
  const std::scoped_lock lock(mutex_);
  if (policy.is_shut()) {
    set_outbound(false);
    if (narrowed_) netfilter_->empty({kGatedProtocols});
    gate_.reset();
    return;
  }
  if (narrowed_ || !policy.is_open()) narrow_to(policy);
  set_outbound(true);
}

// A gate stays when its domains go, for the connections that are still allowed.
void SlotNamespace::narrow_to(const OutboundPolicy& policy) {
  const bool was_narrowed = std::exchange(narrowed_, true);
  if (gate_)
    gate_->set_policy(policy);
  else if (policy.has_domains())
    gate_ = std::make_unique<NameGate>(namespace_.get(), policy);
  netfilter_->replace(kRefusedAddresses, policy.refused());
  if (policy.has_domains())
    netfilter_->add(kGatedProtocols, {IPPROTO_TCP, IPPROTO_UDP});
  else if (was_narrowed)
    netfilter_->empty({kGatedProtocols});
  narrowed_ = !policy.is_open();
  if (outbound_ == false && !was_narrowed) return;  // there are no flows, and the search takes milliseconds
  // A socket that the guest keeps for its lookups must find the gate, or the resolver, anew.
  netfilter_->forget_flows_if([&](const TrackedFlow& flow) {
    return flow.mark == kOutboundMark ? policy.refuses(flow.destination)
                                      : flow.destination == kGuestResolver && flow.protocol == IPPROTO_UDP;
  });
}

// Changing a set's elements takes no lock that other namespaces share, as changing a route would.
void SlotNamespace::set_outbound(bool allowed) {
  if (outbound_ == allowed) return;
  outbound_.reset();
  if (allowed) {
    netfilter_->add(kOutboundProtocols, {IPPROTO_TCP, IPPROTO_UDP, IPPROTO_ICMP});
  } else {
    netfilter_->empty({kOutboundProtocols});
    netfilter_->forget_flows_marked(kOutboundMark);
  }
  outbound_ = allowed;
}

void SlotNamespace::wipe() {
  netfilter_->empty({kOutboundProtocols, kRefusedAddresses, kGatedProtocols, kIpSenders, kArpSenders});
  gate_.reset();
  outbound_ = narrowed_ = false;
  netfilter_->forget_flows();
  // The search takes milliseconds, and many guests never send a packet.
  const std::uint64_t packets = Links().get(host_link_name(number_)).received_packets;
  if (std::exchange(packets_at_last_wipe_, packets) != packets) Netfilter().forget_flows_from(slot_address(number_));
  if (tap_lent_) in_network_namespace(namespace_.get(), [&] { tap_ = create_tap(); });
  tap_lent_ = false;
  if (tap_) reset_tap();
}

void SlotNamespace::lend_tap(unsigned account) {
  checked(ioctl(tap_.get(), TUNSETOWNER, static_cast<unsigned long>(account)), "hand a tap device to a VMM");
  tap_.reset();  // the device is persistent
  tap_lent_ = true;
}

// Undoes what a VMM can do through its descriptor.
void SlotNamespace::reset_tap() {
  const auto control = [&](unsigned long request, auto argument) {
    checked(ioctl(tap_.get(), request, argument), "reset a tap device");
  };
  ifreq address{};
  address.ifr_hwaddr.sa_family = ARPHRD_ETHER;
  std::memcpy(address.ifr_hwaddr.sa_data, kTapMac.data(), kTapMac.size());
  control(SIOCSIFHWADDR, &address);  // which also forgets the link's neighbours
  control(TUNSETPERSIST, 1UL);       // so that it goes with its namespace, in the background, and not in close(2)
  control(TUNSETOFFLOAD, 0UL);
  control(TUNSETVNETHDRSZ, &kPlainVnetHeaderBytes);
  control(TUNDETACHFILTER, 0UL);
  const tun_filter every_frame{};
  control(TUNSETTXFILTER, &every_frame);
  checked(fcntl(tap_.get(), F_SETFL, O_NONBLOCK), "reset a tap device");
  std::array<char, 64> frame{};
  while (read(tap_.get(), frame.data(), frame.size()) > 0) continue;
}

}  // namespace tercet::sandbox
