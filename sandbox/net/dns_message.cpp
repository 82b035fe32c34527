#include "net/dns_message.h"

#include <arpa/inet.h>
#include <arpa/nameser.h>

#include "common/encoding.h"
#include "net/netlink.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint16_t kDnsResponse = 0x8000;
constexpr std::uint16_t kDnsRecursionDesired = 0x100;
constexpr std::uint16_t kDnsRecursionAvailable = 0x80;

std::string dns_number(std::uint16_t value) { return std::string(bytes_of(htons(value))); }

std::string dns_message_of(const DnsQuestion& question, std::uint16_t flags) {
  std::string message = dns_number(question.id) + dns_number(flags | kDnsRecursionDesired) + dns_number(1);
  message.resize(NS_HFIXEDSZ);
  for (const std::string_view label : split_text(question.name, '.'))
    if (!label.empty()) message.append(1, static_cast<char>(label.size())).append(label);
  return message + '\0' + dns_number(question.type) + dns_number(ns_c_in);
}

bool open_dns_message(std::string_view message, ns_msg& parser) {
  return message.size() >= NS_HFIXEDSZ &&
         ns_initparse(reinterpret_cast<const u_char*>(message.data()), static_cast<int>(message.size()), &parser) == 0;
}

// The library writes an odd byte of a name as an escape, with a backslash, which no rule matches.
std::optional<DnsQuestion> only_question(std::string_view message, bool of_response) {
  ns_msg parser{};
  ns_rr question{};
  if (!open_dns_message(message, parser) || (ns_msg_getflag(parser, ns_f_qr) != 0) != of_response ||
      ns_msg_getflag(parser, ns_f_opcode) != ns_o_query || ns_msg_count(parser, ns_s_qd) != 1 ||
      ns_parserr(&parser, ns_s_qd, 0, &question) < 0 || question.rr_class != ns_c_in)
    return std::nullopt;
  return DnsQuestion{static_cast<std::uint16_t>(ns_msg_id(parser)), question.name, question.type};
}

}  // namespace

std::optional<DnsQuestion> DnsQuestion::from(std::string_view message) { return only_question(message, false); }

std::string DnsQuestion::query() const { return dns_message_of(*this, 0); }

std::string DnsQuestion::no_such_name() const {
  return dns_message_of(*this, kDnsResponse | kDnsRecursionAvailable | ns_r_nxdomain);
}

std::string DnsQuestion::server_failure() const {
  return dns_message_of(*this, kDnsResponse | kDnsRecursionAvailable | ns_r_servfail);
}

bool DnsQuestion::is_answered_by(std::string_view message) const {
  if (is_truncated_answer(message)) return message.starts_with(dns_number(id));  // it may end in mid-record
  const std::optional<DnsQuestion> echo = only_question(message, true);
  return echo && echo->id == id && echo->type == type && equal_in_any_case(echo->name, name);
}

bool is_truncated_answer(std::string_view message) { return message.size() >= NS_HFIXEDSZ && (message[2] & 2) != 0; }

std::string answer_with_id(std::string message, std::uint16_t id) { return message.replace(0, 2, dns_number(id)); }

std::vector<Ipv4> addresses_in_answer(std::string_view message) {
  std::vector<Ipv4> addresses;
  ns_msg parser{};
  if (!open_dns_message(message, parser)) return addresses;
  ns_rr record{};
  for (int index = 0; index < ns_msg_count(parser, ns_s_an) && ns_parserr(&parser, ns_s_an, index, &record) == 0;
       ++index)
    if (record.type == ns_t_a && record.rdlength == sizeof(Ipv4)) addresses.push_back(ns_get32(record.rdata));
  return addresses;
}

}  // namespace tercet::sandbox
