#include "net/netfilter.h"

#include <arpa/inet.h>
#include <linux/netfilter.h>
#include <linux/netfilter/nf_tables.h>
#include <linux/netfilter/nfnetlink.h>
#include <linux/netfilter/nfnetlink_conntrack.h>
#include <linux/netlink.h>

#include <cerrno>

#include "common/error.h"
#include "common/tool.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint32_t kFilterBySource = 1;  // the kernel's CTA_FILTER_F_CTA_IP_SRC, which its headers do not export

NetlinkMessage nftables_message(int type, int flags, int family) {
  return {NFNL_SUBSYS_NFTABLES << 8 | type, flags, bytes_of(nfgenmsg{static_cast<std::uint8_t>(family)})};
}

NetlinkMessage set_message(int type, int flags, const NftSet& set) {
  return nftables_message(type, flags, set.family)
      .text(NFTA_SET_ELEM_LIST_TABLE, set.table)
      .text(NFTA_SET_ELEM_LIST_SET, set.name);
}

NetlinkMessage flow_message(int type, int flags) {
  return {NFNL_SUBSYS_CTNETLINK << 8 | type, flags, bytes_of(nfgenmsg{AF_INET})};
}

}  // namespace

void load_ruleset(const std::string& text) {
  run_tool(
      {.arguments = {require_program("nft", "nftables"), "-f", "-"}, .input = text, .limit = std::chrono::seconds(60)});
}

Netfilter::Netfilter() : socket_(NETLINK_NETFILTER) {}

std::set<std::string> Netfilter::tables() {
  std::set<std::string> names;
  for (const std::string& reply :
       socket_.request(nftables_message(NFT_MSG_GETTABLE, NLM_F_DUMP, NFPROTO_IPV4), "list nftables' tables"))
    names.insert(attributes_after<nfgenmsg>(reply).text(NFTA_TABLE_NAME));
  return names;
}

std::vector<std::string> Netfilter::dropping_chains(int hook) {
  std::vector<std::string> names;
  for (const int family : {NFPROTO_IPV4, NFPROTO_INET}) {
    for (const std::string& reply :
         socket_.request(nftables_message(NFT_MSG_GETCHAIN, NLM_F_DUMP, family), "list nftables' chains")) {
      const NetlinkAttributes chain = attributes_after<nfgenmsg>(reply);
      if (!chain.bytes(NFTA_CHAIN_POLICY).empty() && chain.big_endian(NFTA_CHAIN_POLICY) == NF_DROP &&
          std::cmp_equal(chain.inside(NFTA_CHAIN_HOOK).big_endian(NFTA_HOOK_HOOKNUM), hook))
        names.push_back(chain.text(NFTA_CHAIN_TABLE) + "/" + chain.text(NFTA_CHAIN_NAME));
    }
  }
  return names;
}

void Netfilter::add(const NftSet& set, const std::vector<std::uint8_t>& elements) {
  NetlinkMessage message = set_message(NFT_MSG_NEWSETELEM, NLM_F_CREATE | NLM_F_ACK, set);
  message.begin(NFTA_SET_ELEM_LIST_ELEMENTS);
  for (const std::uint8_t element : elements)
    message.begin(NFTA_LIST_ELEM).begin(NFTA_SET_ELEM_KEY).put(NFTA_DATA_VALUE, bytes_of(element)).end().end();
  commit({message.end()});
}

// The kernel takes a range as its first address, and the one after its last.
void Netfilter::replace(const NftSet& set, const std::vector<AddressRange>& ranges) {
  constexpr std::size_t kRangesInAMessage = 512;  // an attribute holds less than 64 KiB
  std::vector changes{set_message(NFT_MSG_DELSETELEM, ranges.empty() ? NLM_F_ACK : 0, set)};
  for (std::span rest(ranges); !rest.empty();) {
    const std::span part = rest.first(std::min(rest.size(), kRangesInAMessage));
    rest = rest.subspan(part.size());
    NetlinkMessage message = set_message(NFT_MSG_NEWSETELEM, NLM_F_CREATE | (rest.empty() ? NLM_F_ACK : 0), set);
    const auto element = [&](Ipv4 key) -> NetlinkMessage& {
      return message.begin(NFTA_LIST_ELEM).begin(NFTA_SET_ELEM_KEY).big_endian(NFTA_DATA_VALUE, key).end();
    };
    message.begin(NFTA_SET_ELEM_LIST_ELEMENTS);
    for (const AddressRange& range : part) {
      element(range.first).end();
      if (range.last != kEveryAddress.last)
        element(range.last + 1).big_endian(NFTA_SET_ELEM_FLAGS, NFT_SET_ELEM_INTERVAL_END).end();
    }
    changes.push_back(message.end());
  }
  commit(std::move(changes));
}

bool Netfilter::has(const NftSet& set) {
  const NetlinkMessage question = nftables_message(NFT_MSG_GETSET, NLM_F_ACK, set.family)
                                      .text(NFTA_SET_TABLE, set.table)
                                      .text(NFTA_SET_NAME, set.name);
  if (socket_.try_request({question})) return true;
  if (errno != ENOENT) throw_errno("read a sandbox's network rules");
  return false;
}

void Netfilter::empty(const std::vector<NftSet>& sets) {
  std::vector<NetlinkMessage> changes;
  changes.reserve(sets.size());
  for (const NftSet& set : sets)
    changes.push_back(set_message(NFT_MSG_DELSETELEM, &set == &sets.back() ? NLM_F_ACK : 0, set));
  commit(std::move(changes));
}

void Netfilter::commit(std::vector<NetlinkMessage> changes) {
  const nfgenmsg batch{.res_id = htons(NFNL_SUBSYS_NFTABLES)};
  changes.emplace(changes.begin(), NFNL_MSG_BATCH_BEGIN, 0, bytes_of(batch));
  changes.emplace_back(NFNL_MSG_BATCH_END, 0, bytes_of(batch));
  if (!socket_.try_request(std::move(changes))) throw_errno("change a sandbox's network rules");
}

void Netfilter::forget_flows() { socket_.request(flow_message(IPCTNL_MSG_CT_DELETE, NLM_F_ACK), "end flows"); }

void Netfilter::forget_flows_marked(std::uint32_t mark) {
  socket_.request(flow_message(IPCTNL_MSG_CT_DELETE, NLM_F_ACK).big_endian(CTA_MARK, mark), "end flows");
}

void Netfilter::forget_flows_from(Ipv4 source) {
  NetlinkMessage dump = flow_message(IPCTNL_MSG_CT_GET, NLM_F_DUMP);
  dump.begin(CTA_TUPLE_ORIG).begin(CTA_TUPLE_IP).big_endian(CTA_IP_V4_SRC, source).end().end();
  dump.begin(CTA_FILTER).number(CTA_FILTER_ORIG_FLAGS, kFilterBySource).end();
  // Kernels before 5.8 ignore the filter.
  forget_listed(dump, [&](const TrackedFlow& flow) { return flow.source == source; });
}

void Netfilter::forget_flows_if(const std::function<bool(const TrackedFlow&)>& is_over) {
  forget_listed(flow_message(IPCTNL_MSG_CT_GET, NLM_F_DUMP), is_over);
}

void Netfilter::forget_listed(const NetlinkMessage& dump, const std::function<bool(const TrackedFlow&)>& is_over) {
  for (const std::string& reply : socket_.request(dump, "list flows")) {
    const NetlinkAttributes flow = attributes_after<nfgenmsg>(reply);
    const NetlinkAttributes tuple = flow.inside(CTA_TUPLE_ORIG);
    const NetlinkAttributes addresses = tuple.inside(CTA_TUPLE_IP);
    const auto protocol = value_from<std::uint8_t>(tuple.inside(CTA_TUPLE_PROTO).bytes(CTA_PROTO_NUM));
    if (!is_over({addresses.big_endian(CTA_IP_V4_SRC), addresses.big_endian(CTA_IP_V4_DST), protocol,
                  flow.big_endian(CTA_MARK)}))
      continue;
    NetlinkMessage removal = flow_message(IPCTNL_MSG_CT_DELETE, NLM_F_ACK);
    removal.put(CTA_TUPLE_ORIG | NLA_F_NESTED, flow.bytes(CTA_TUPLE_ORIG));
    if (!flow.bytes(CTA_ZONE).empty()) removal.put(CTA_ZONE, flow.bytes(CTA_ZONE));
    if (!socket_.try_request({removal}) && errno != ENOENT) throw_errno("end a flow");
  }
}

Fd watch_ruleset() {
  Fd events(checked(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_NETFILTER), "watch nftables"));
  const sockaddr_nl group{.nl_family = AF_NETLINK, .nl_groups = 1U << (NFNLGRP_NFTABLES - 1)};
  checked(bind(events.get(), reinterpret_cast<const sockaddr*>(&group), sizeof group), "watch nftables");
  return events;
}

}  // namespace tercet::sandbox
