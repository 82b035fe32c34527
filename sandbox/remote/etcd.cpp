#include "remote/etcd.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/error.h"
#include "os/environment.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::seconds kEtcdLimit{5};
// etcd takes 128 operations in a transaction, less those of the transactions around it.
constexpr std::size_t kOperationsAtOnce = 56;
constexpr std::size_t kEntriesOnAPage = 1000;

std::int64_t number_in(const Json& object, const char* field) {
  return parse_integer<std::int64_t>(object.value(field, "0")).value_or(0);  // 64 bits come as text
}

std::string end_of_prefix(std::string prefix) {
  ++prefix.back();
  return prefix;
}

void add_etcd_credentials(void* curl) {
  for (const auto& [option, variable] : {std::pair{CURLOPT_CAINFO, "ETCDCTL_CACERT"},
                                         {CURLOPT_SSLCERT, "ETCDCTL_CERT"},
                                         {CURLOPT_SSLKEY, "ETCDCTL_KEY"}})
    if (const std::string file = environment_value(variable); !file.empty())
      curl_easy_setopt(curl, option, file.c_str());
  curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");  // a lease must not depend on a proxy that is there for downloads
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, CURL_HTTP_VERSION_1_1);
}

std::string etcd_complaint(const Answer& answer) {
  if (!answer.failure.empty()) return answer.failure;
  const Json body = Json::parse(answer.body, nullptr, false);
  const Json& error = body.contains("error") && body.at("error").is_object() ? body.at("error") : body;
  if (error.contains("message") && error.at("message").is_string()) return error.at("message");
  return "it answered " + std::to_string(answer.status) + ", unlike etcd 3.4 or later with its JSON gateway on";
}

}  // namespace

Etcd::Etcd(const std::string& urls, const std::string& prefix) {
  std::optional<std::string> path;
  for (const std::string_view piece : split_text(urls, ',')) {
    std::string url(trim_space(piece));
    if (url.find("://") == std::string::npos) url.insert(0, "http://");
    const std::size_t host = url.find("://") + 3;
    const std::string scheme = lower_case(url.substr(0, host));
    if (url.find('@') != std::string::npos)
      throw Error(Fault::invalid, "give etcd's user and password in ETCDCTL_USER, as NAME:PASSWORD, not in its URL");
    while (url.size() > host && url.ends_with('/')) url.pop_back();
    const std::size_t slash = std::min(url.find('/', host), url.size());
    if ((scheme != "http://" && scheme != "https://") || slash == host)
      throw Error(Fault::invalid, '"' + std::string(piece) + "\" is no URL of etcd, such as http://10.0.0.1:2379");
    if (path.value_or(url.substr(slash)) != url.substr(slash))
      throw Error(Fault::invalid, "the URLs of etcd must all have the same path");
    path = url.substr(slash);
    servers_.push_back(url.substr(0, slash));
  }
  prefix_ = path.value_or("") + prefix;
}

std::string Etcd::first_host() const {
  const std::string authority = servers_.front().substr(servers_.front().find("://") + 3);
  return authority.starts_with('[') ? authority.substr(1, authority.find(']') - 1)
                                    : authority.substr(0, authority.find(':'));
}

Etcd::Totals Etcd::totals() const {
  const std::scoped_lock lock(mutex_);
  return totals_;
}

Answer Etcd::post(const std::string& url, const std::string& body, std::chrono::milliseconds limit, bool with_token) {
  // A server that is cut off from its leader then says so at once.
  Transfer transfer{.method = "POST",
                    .url = url,
                    .headers = {{"Content-Type", "application/json"}, {"Grpc-Metadata-hasleader", "true"}},
                    .body = body,
                    .limit = limit,
                    .adjust = add_etcd_credentials};
  std::unique_lock lock(mutex_);
  if (with_token && !token_.empty()) transfer.headers.add("Authorization", token_);
  lock.unlock();
  Answer answer = http_.perform(transfer);
  lock.lock();
  ++totals_.requests;
  totals_.bytes_sent += body.size();
  totals_.bytes_received += answer.body.size();
  return answer;
}

Answer Etcd::post_as_user(const std::string& server, const char* path, const std::string& body,
                          std::chrono::milliseconds limit) {
  Answer answer = post(server + path, body, limit, true);
  const std::string user = environment_value("ETCDCTL_USER");
  if (user.empty() || (answer.status != 400 && answer.status != 401)) return answer;

  const std::size_t colon = user.find(':');
  const std::string password =
      colon == std::string::npos ? environment_value("ETCDCTL_PASSWORD") : user.substr(colon + 1);
  Answer login = post(server + "/v3/auth/authenticate",
                      dump_json({{"name", user.substr(0, colon)}, {"password", password}}), limit, false);
  if (login.status != 200 || !login.failure.empty()) return login;
  {
    const std::scoped_lock lock(mutex_);
    token_ = parse_json(login.body).value("token", "");
  }
  return post(server + path, body, limit, true);
}

Json Etcd::call(const char* path, const Json& request, std::chrono::milliseconds limit) {
  const std::string body = request.dump();
  std::string complaints;
  const std::size_t first = favoured_;
  for (std::size_t tried = 0; tried < servers_.size(); ++tried) {
    const std::size_t index = (first + tried) % servers_.size();
    const Answer answer = post_as_user(servers_[index], path, body, limit);
    Json reply = Json::parse(answer.body, nullptr, false);
    if (answer.status == 200 && (reply.contains("header") || reply.contains("result"))) {
      favoured_ = index;
      return reply;
    }
    complaints += (tried > 0 ? "; at " : "") + servers_[index] + ": " + etcd_complaint(answer);
  }
  throw Error(Fault::unavailable, "cannot use etcd at " + complaints);
}

Json Etcd::encode_key(const std::string& key) const {
  Json fields{{"key", base64_encode(prefix_ + key)}};
  if (key.ends_with('/')) fields["range_end"] = base64_encode(end_of_prefix(prefix_ + key));
  return fields;
}

Json Etcd::encode(const Condition& condition) const {
  Json fields = encode_key(condition.key);
  const auto test = static_cast<std::size_t>(condition.test);
  fields["result"] = std::array{"EQUAL", "GREATER", "EQUAL", "GREATER", "LESS"}.at(test);
  if (condition.test <= Condition::Test::exists)
    fields.update({{"target", "MOD"}, {"mod_revision", std::to_string(condition.revision)}});
  else
    fields.update({{"target", "VALUE"}, {"value", base64_encode(condition.value)}});
  return fields;
}

Json Etcd::encode(const std::vector<Operation>& operations) const {
  Json list = Json::array();
  for (const Operation& operation : operations) {
    Json fields = encode_key(operation.key);
    if (operation.verb == Operation::Verb::put)
      fields.update({{"value", base64_encode(operation.value)}, {"lease", std::to_string(operation.lease)}});
    const auto verb = static_cast<std::size_t>(operation.verb);
    list.push_back({{std::array{"request_range", "request_put", "request_delete_range"}.at(verb), std::move(fields)}});
  }
  if (list.size() <= kOperationsAtOnce) return list;
  Json nested = Json::array();
  for (std::size_t index = 0; index < list.size(); ++index)
    nested[index / kOperationsAtOnce]["request_txn"]["success"].push_back(std::move(list[index]));
  return nested;
}

Etcd::Entry Etcd::decode(const Json& entry) const {
  return {base64_decode(entry.at("key").get<std::string>()).substr(prefix_.size()),
          base64_decode(entry.value("value", "")), number_in(entry, "mod_revision")};
}

Etcd::Outcome Etcd::transact(const std::vector<Condition>& conditions, const std::vector<Operation>& then,
                             const std::vector<Operation>& otherwise) {
  Json request{{"compare", Json::array()}, {"success", encode(then)}, {"failure", encode(otherwise)}};
  for (const Condition& condition : conditions) request["compare"].push_back(encode(condition));
  const Json reply = call("/v3/kv/txn", request, kEtcdLimit);

  Outcome outcome{reply.value("succeeded", false), number_in(reply.at("header"), "revision")};
  for (const Json& response : reply.value("responses", Json::array())) {
    if (!response.contains("response_range")) continue;
    const Json& range = response.at("response_range");
    outcome.found.push_back(range.contains("kvs") ? std::optional(decode(range.at("kvs").at(0))) : std::nullopt);
  }
  if (std::ranges::any_of(then, [](const Operation& each) { return each.verb != Operation::Verb::get; })) {
    const std::scoped_lock lock(mutex_);
    ++totals_.writes;
  }
  return outcome;
}

std::vector<Etcd::Entry> Etcd::read_each(const std::vector<std::string>& keys) {
  std::vector<Entry> entries;
  std::vector<Operation> batch;
  for (const std::string& key : keys) {
    batch.push_back(get(key));
    if (batch.size() < kOperationsAtOnce && &key != &keys.back()) continue;
    for (std::optional<Entry>& entry : transact({}, std::exchange(batch, {})).found)
      if (entry) entries.push_back(std::move(*entry));
  }
  return entries;
}

void Etcd::scan(const std::string& prefix, const std::function<void(Entry)>& take, std::size_t most) {
  Json request = encode_key(prefix);
  while (most > 0) {
    request["limit"] = std::min(most, kEntriesOnAPage);
    const Json page = call("/v3/kv/range", request, 3 * kEtcdLimit);
    request.emplace("revision", page.at("header").at("revision"));
    if (!page.contains("kvs")) return;
    for (const Json& entry : page.at("kvs")) take(decode(entry));
    if (!page.value("more", false)) return;
    most -= page.at("kvs").size();
    request["key"] = base64_encode(prefix_ + decode(page.at("kvs").back()).key + '\0');
  }
}

std::vector<std::string> Etcd::names_under(const std::string& prefix, std::size_t most) {
  std::vector<std::string> names;
  scan(prefix, [&](const Entry& entry) { names.push_back(entry.key.substr(prefix.size())); }, most);
  return names;
}

std::int64_t Etcd::grant(std::chrono::seconds life) {
  return number_in(call("/v3/lease/grant", {{"TTL", life.count()}}, kEtcdLimit), "ID");
}

std::chrono::seconds Etcd::renew(std::int64_t lease, std::chrono::milliseconds limit) {
  return std::chrono::seconds(
      number_in(call("/v3/lease/keepalive", {{"ID", std::to_string(lease)}}, limit).at("result"), "TTL"));
}

void Etcd::revoke(std::int64_t lease) { call("/v3/lease/revoke", {{"ID", std::to_string(lease)}}, kEtcdLimit); }

}  // namespace tercet::sandbox
