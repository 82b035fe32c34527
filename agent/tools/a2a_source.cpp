#include <algorithm>
#include <mutex>
#include <optional>

#include "common/encoding.h"
#include "link/links.h"
#include "tools/a2a_wire.h"
#include "tools/json_fields.h"
#include "tools/peer_call.h"
#include "tools/tool_source.h"

namespace tercet::agent {
namespace {

constexpr Milliseconds kFirstPoll{20};
constexpr Milliseconds kLongestPoll{2000};
constexpr Milliseconds kA2aReadTimeout{15'000};

constexpr const char* kAgentToolSchema =
    R"({"type":"object","properties":{)"
    R"("task":{"type":"string","description":"What to ask of the agent, with all that it needs to know"},)"
    R"("reply_to":{"type":"string","description":"Only to answer a question of the agent's: the id that came with it"})"
    R"(},"required":["task"]})";

struct AgentEndpoint {
  std::string url;
  bool json_rpc = true;  // otherwise HTTP+JSON
  std::string tenant{};
};

struct AgentAnswer {
  Json result;
  std::string error{};
  bool may_have_started = false;  // the error is the server's own, and says nothing of the task
};

std::string card_url(std::string url) {
  if (Url(url).path.ends_with(".json")) return url;
  while (url.ends_with('/')) url.pop_back();
  return url + kAgentCardPath;
}

// The task is started at once and then polled, so that a link that drops meanwhile loses nothing.
class A2aSource final : public ToolSource {
 public:
  A2aSource(A2aConfig config, const NetworkPolicy& network)
      : config_(std::move(config)), boundary_(network.boundary), http_(network, "the agent \"" + config_.name + '"') {
    boundary_.require(http_.role(), config_.url);
    headers_ = bearer_from(config_.api_key_env, http_.role());
    headers_.add("A2A-Version", "1.0");
  }

  std::vector<ToolDescription> list() override {
    const Json card = read_card({});
    std::string description = text_of(card, "description");
    for (const Json& skill : list_of(card, "skills"))
      if (const std::string words = text_of(skill, "description"); description.find(words) == std::string::npos)
        add_line(description, "- " + text_of(skill, "name") + ": " + words);
    return {{config_.name, description, kAgentToolSchema}};
  }

  ToolResult call(const ToolCall& call, const std::stop_token& stop) override {
    return outcome_of([&]() -> ToolResult {
      const Deadline deadline = Clock::now() + config_.timeout;
      const AgentEndpoint endpoint = known_endpoint(stop);
      const Json arguments = parse_json(call.arguments, kMaxPeerJsonDepth);
      Json message = text_message(call.id, "ROLE_USER", text_of(arguments, "task"));
      if (!text_of(arguments, "reply_to").empty()) message["taskId"] = arguments["reply_to"];
      const AgentAnswer answer = send_message(endpoint, message, deadline, stop);
      if (!answer.error.empty()) return {answer.may_have_started ? Outcome::in_doubt : Outcome::failed, answer.error};
      if (answer.result.contains("message")) return {Outcome::done, parts_text(answer.result["message"])};
      return await_task(endpoint, field_of(answer.result, "task"), deadline, stop);
    });
  }

 private:
  Json read_card(const std::stop_token& stop) {
    const std::string url = card_url(config_.url);
    const HttpReply reply = http_.send(peer_call(url, headers_, "", Clock::now() + kA2aReadTimeout, stop));
    require_served(reply, http_.role());
    Json card = json_or_null(reply.body);
    if (!reply.ok() || !card.is_object())
      throw Error(Fault::invalid, http_.role() + " has no card at " + Url(url).path + ": " + reply.summary());
    for (const Json& interface : list_of(card, "supportedInterfaces")) {
      const std::string binding = text_of(interface, "protocolBinding");
      const std::string version = text_of(interface, "protocolVersion");
      if ((binding != "JSONRPC" && binding != "HTTP+JSON") || !(version.empty() || version.starts_with("1."))) continue;
      const std::string address = Url(url).resolve(text_of(interface, "url")).text;
      boundary_.require("the address in the card of " + http_.role(), address);
      const std::scoped_lock lock(mutex_);
      endpoint_ = {address, binding == "JSONRPC", text_of(interface, "tenant")};
      return card;
    }
    throw Error(Fault::invalid, "the card of " + http_.role() + " offers no A2A 1.0 over JSONRPC or HTTP+JSON");
  }

  AgentEndpoint known_endpoint(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (endpoint_.url.empty()) {
      lock.unlock();
      before_the_call([&] { read_card(stop); });
      lock.lock();
    }
    return endpoint_;
  }

  static std::string resource_url(AgentEndpoint endpoint, const std::string& path) {
    if (!endpoint.url.ends_with('/')) endpoint.url += '/';
    return endpoint.url + (endpoint.tenant.empty() ? "" : percent_encode(endpoint.tenant) + '/') + path;
  }

  static std::string rpc_body(const AgentEndpoint& endpoint, const char* method, Json parameters) {
    if (!endpoint.tenant.empty()) parameters["tenant"] = endpoint.tenant;
    return dump_json({{"jsonrpc", "2.0"}, {"id", 1}, {"method", method}, {"params", std::move(parameters)}});
  }

  AgentAnswer ask(const AgentEndpoint& endpoint, const HttpCall& call) {
    const HttpReply reply = http_.send(call);
    require_served(reply, http_.role());
    const Json body = json_or_null(reply.body);
    const Json& error = field_of(body, "error");
    if (error.is_object())
      return {{}, http_.role() + " answered: " + text_of(error, "message"), field_of(error, "code") == -32603};
    if (!reply.ok() || !body.is_object()) return {{}, http_.role() + " answered " + reply.summary(), reply.ok()};
    return {endpoint.json_rpc ? field_of(body, "result") : body};
  }

  AgentAnswer send_message(const AgentEndpoint& endpoint, const Json& message, Deadline deadline,
                           const std::stop_token& stop) {
    // After a reply, a poll could still show the question that it answered, so a reply waits for its outcome.
    const Json parameters = {{"message", message},
                             {"configuration", {{"returnImmediately", !message.contains("taskId")}}}};
    HttpHeaders headers = headers_;
    headers.add("Idempotency-Key", text_of(message, "messageId"));
    const std::string body = endpoint.json_rpc ? rpc_body(endpoint, "SendMessage", parameters) : dump_json(parameters);
    const std::string url = endpoint.json_rpc ? endpoint.url : resource_url(endpoint, "message:send");
    return ask(endpoint, peer_call(url, headers, body, deadline, stop));
  }

  AgentAnswer get_task(const AgentEndpoint& endpoint, const std::string& id, const std::stop_token& stop) {
    const std::string body = endpoint.json_rpc ? rpc_body(endpoint, "GetTask", {{"id", id}}) : "";
    const std::string url = endpoint.json_rpc ? endpoint.url : resource_url(endpoint, "tasks/" + percent_encode(id));
    HttpCall call = peer_call(url, headers_, body, Clock::now() + kA2aReadTimeout, stop);
    call.repeatable = true;
    return ask(endpoint, call);
  }

  ToolResult await_task(const AgentEndpoint& endpoint, Json task, Deadline deadline, const std::stop_token& stop) {
    const std::string id = text_of(task, "id");
    if (id.empty()) return {Outcome::in_doubt, http_.role() + " answered with neither a message nor a task"};
    std::string trouble;
    for (Milliseconds pause = kFirstPoll;; pause = std::min(pause * 3 / 2, kLongestPoll)) {
      if (std::optional<ToolResult> result = task_result(task)) return std::move(*result);
      if (Clock::now() >= deadline || !sleep_until(std::min(deadline, Clock::now() + pause), stop)) break;
      try {
        AgentAnswer answer = get_task(endpoint, id, stop);
        if (!answer.error.empty() && !answer.may_have_started) return {Outcome::in_doubt, answer.error};
        trouble = answer.error;
        if (trouble.empty()) task = std::move(answer.result);
      } catch (const NetworkError& error) {
        trouble = error.what();
      } catch (const Error& error) {
        return {Outcome::in_doubt, error.what()};
      }
    }
    return {Outcome::in_doubt,
            http_.role() + " has not finished its task " + id + (trouble.empty() ? "" : ": " + trouble)};
  }

  A2aConfig config_;
  Boundary boundary_;
  HttpClient http_;
  HttpHeaders headers_;
  std::mutex mutex_;
  AgentEndpoint endpoint_;
};

}  // namespace

std::unique_ptr<ToolSource> make_a2a_source(const A2aConfig& config, const NetworkPolicy& network) {
  return std::make_unique<A2aSource>(config, network);
}

}  // namespace tercet::agent
