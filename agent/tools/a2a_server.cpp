#include "tools/a2a_server.h"

#include <algorithm>

#include "common/encoding.h"
#include "common/error.h"
#include "tools/a2a_wire.h"
#include "tools/json_fields.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kMaxA2aRequestBytes = std::size_t{8} << 20;
constexpr std::size_t kMaxA2aIdBytes = 1024;
constexpr std::chrono::milliseconds kLookAgain{100};
constexpr std::chrono::seconds kKeepAlive{3};  // the Python SDK's client gives up after five seconds of silence

enum class RpcCode : std::int16_t {
  task_not_found = -32001,
  task_not_cancelable = -32002,
  no_push_notifications = -32003,
  unsupported_operation = -32004,
  unsupported_content = -32005,
  unsupported_version = -32009,
  invalid_request = -32600,
  no_such_method = -32601,
  invalid_parameters = -32602,
  internal = -32603,
  not_json = -32700,
};

struct RpcError : std::runtime_error {
  RpcError(RpcCode kind, const std::string& message) : std::runtime_error(message), code(kind) {}
  RpcCode code;
};

std::string state_of(const Json& task) { return text_of(task["status"], "state"); }

bool is_under_way(const Json& task) {
  return state_of(task) == "TASK_STATE_SUBMITTED" || state_of(task) == "TASK_STATE_WORKING";
}

bool has_ended(const Json& task) { return !is_under_way(task) && state_of(task) != "TASK_STATE_INPUT_REQUIRED"; }

std::int64_t count_in(const Json& parameters, const std::string& name, std::int64_t otherwise) {
  const Json& value = field_of(parameters, name);
  if (value.is_null()) return otherwise;
  const auto count = parse_integer(value.is_string() ? text_of(parameters, name) : dump_json(value));
  if (!count) throw RpcError(RpcCode::invalid_parameters, name + " must be a whole number");
  return *count;
}

Json with_history(Json task, std::int64_t length) {
  if (length == 0) task.erase("history");
  return task;
}

std::string task_text(const Json& message) {
  const std::string id = text_of(message, "messageId");
  if (id.empty() || std::max(id.size(), text_of(message, "contextId").size()) > kMaxA2aIdBytes)
    throw RpcError(RpcCode::invalid_parameters, "a message needs a messageId, and no id may pass 1024 bytes");
  for (const Json& part : list_of(message, "parts"))
    if (!field_of(part, "text").is_string() && !part.contains("data"))
      throw RpcError(RpcCode::unsupported_content, "this agent reads text and data parts, and no files");
  std::string text = parts_text(message);
  if (trim_space(text).empty()) throw RpcError(RpcCode::invalid_parameters, "the message has no text");
  return text;
}

class A2aCall {
 public:
  A2aCall(A2aTasks& tasks, HttpExchange& exchange) : tasks_(tasks), exchange_(exchange) {}

  void serve() {
    const std::string body = exchange_.read_whole_body(kMaxA2aRequestBytes);
    try {
      dispatch(read_request(body));
    } catch (const RpcError& error) {
      fail(error);
    } catch (const Error& error) {
      if (error.fault() == Fault::unavailable) throw HttpError(429, error.what());
      fail({error.fault() == Fault::not_found ? RpcCode::task_not_found : RpcCode::internal, error.what()});
    }
  }

 private:
  Json read_request(const std::string& body) {
    Json request;
    try {
      request = parse_json(body, kMaxPeerJsonDepth / 2);
    } catch (const Error& error) {
      throw RpcError(RpcCode::not_json, error.what());
    }
    if (field_of(request, "id").is_primitive()) id_ = field_of(request, "id");
    if (field_of(request, "jsonrpc") != "2.0" || text_of(request, "method").empty())
      throw RpcError(RpcCode::invalid_request, "the request is not a single JSON-RPC 2.0 call");
    const std::string version = exchange_.request().headers.find("A2A-Version").value_or("1.0");
    if (!version.starts_with("1.") || text_of(request, "method").find('/') != std::string::npos)
      throw RpcError(RpcCode::unsupported_version, "this agent speaks A2A 1.0 only");
    return request;
  }

  void dispatch(const Json& request) {
    const std::string method = text_of(request, "method");
    const Json& parameters = field_of(request, "params");
    if (method == "SendMessage")
      send_message(parameters);
    else if (method == "SendStreamingMessage")
      stream(tasks_.describe(accept(parameters)));
    else if (method == "SubscribeToTask")
      stream(unfinished_task(parameters, RpcCode::unsupported_operation));
    else if (method == "GetTask")
      answer("result", with_history(named_task(parameters), count_in(parameters, "historyLength", 1)));
    else if (method == "ListTasks")
      answer("result", list_tasks(parameters));
    else if (method == "CancelTask")
      cancel_task(parameters);
    else if (method.find("PushNotificationConfig") != std::string::npos)
      throw RpcError(RpcCode::no_push_notifications, "this agent sends no push notifications");
    else if (method == "GetExtendedAgentCard")
      throw RpcError(RpcCode::unsupported_operation, "this agent has no extended card");
    else
      throw RpcError(RpcCode::no_such_method, "there is no method " + method.substr(0, 100));
  }

  Json named_task(const Json& parameters) const {
    if (text_of(parameters, "id").empty()) throw RpcError(RpcCode::invalid_parameters, "the task's id is missing");
    return tasks_.describe(text_of(parameters, "id"));
  }

  Json unfinished_task(const Json& parameters, RpcCode otherwise) const {
    Json task = named_task(parameters);
    if (has_ended(task)) throw RpcError(otherwise, "the task has ended: " + state_of(task));
    return task;
  }

  std::string accept(const Json& parameters) {
    const Json& message = field_of(parameters, "message");
    if (const std::string task = text_of(message, "taskId"); !task.empty())
      throw tasks_.exists(task)
          ? RpcError(RpcCode::unsupported_operation, "a task takes one message; send the next with its contextId alone")
          : RpcError(RpcCode::task_not_found, "there is no task " + task.substr(0, 100));
    if (!field_of(field_of(parameters, "configuration"), "taskPushNotificationConfig").is_null())
      throw RpcError(RpcCode::no_push_notifications, "this agent sends no push notifications");
    return tasks_.accept(message, task_text(message));
  }

  Json look_again(const Json& task) const {
    if (exchange_.client_gone()) throw Error(Fault::internal, "the server is stopping; the task is kept");
    tasks_.await_change(kLookAgain);
    return tasks_.describe(text_of(task, "id"));
  }

  void send_message(const Json& parameters) {
    const Json& configuration = field_of(parameters, "configuration");
    const std::int64_t history = count_in(configuration, "historyLength", 1);
    Json task = tasks_.describe(accept(parameters));
    while (field_of(configuration, "returnImmediately") != true && is_under_way(task)) task = look_again(task);
    answer("result", {{"task", with_history(std::move(task), history)}});
  }

  void cancel_task(const Json& parameters) {
    if (state_of(named_task(parameters)) != "TASK_STATE_CANCELED")
      tasks_.cancel(text_of(unfinished_task(parameters, RpcCode::task_not_cancelable), "id"));
    answer("result", named_task(parameters));
  }

  void stream(Json task) {
    exchange_.begin_response(200, {{"Content-Type", "text/event-stream"}, {"Cache-Control", "no-store"}});
    answer("result", {{"task", task}});
    const auto update = [&](const char* kind, const char* field, const Json& value) {
      answer("result", {{kind, {{"taskId", task["id"]}, {"contextId", task["contextId"]}, {field, value}}}});
    };
    for (Deadline quiet_until = Clock::now() + kKeepAlive; is_under_way(task);) {
      const std::string before = state_of(task);
      task = look_again(task);
      for (const Json& artifact : list_of(task, "artifacts")) update("artifactUpdate", "artifact", artifact);
      if (state_of(task) != before) update("statusUpdate", "status", task["status"]);
      if (Clock::now() < quiet_until) continue;
      exchange_.write_body(": working\n\n");
      quiet_until = Clock::now() + kKeepAlive;
    }
    exchange_.end_response();
  }

  Json list_tasks(const Json& parameters) const {
    const std::int64_t size = count_in(parameters, "pageSize", 50);
    if (size < 1 || size > 100) throw RpcError(RpcCode::invalid_parameters, "pageSize must be from 1 to 100");
    const std::string after = text_of(parameters, "statusTimestampAfter");
    const auto earliest = after.empty() ? std::chrono::system_clock::time_point() : parse_rfc3339(after);
    if (!earliest) throw RpcError(RpcCode::invalid_parameters, "statusTimestampAfter is not an RFC 3339 time");
    const std::string state = text_of(parameters, "status");
    const std::string token = text_of(parameters, "pageToken");

    Json page = {{"tasks", Json::array()}, {"nextPageToken", ""}, {"pageSize", size}};
    std::size_t total = 0;
    std::string last;
    for (const auto& [changed, id] : tasks_.list(text_of(parameters, "contextId"))) {
      if (changed < rfc3339(*earliest)) break;
      if (!state.empty() && state != "TASK_STATE_UNSPECIFIED" && state_of(tasks_.describe(id)) != state) continue;
      ++total;
      if (!token.empty() && changed + id >= token) continue;
      if (std::ssize(page["tasks"]) == size) {
        page["nextPageToken"] = last;
        continue;
      }
      Json task = with_history(tasks_.describe(id), count_in(parameters, "historyLength", 1));
      if (field_of(parameters, "includeArtifacts") != true) task.erase("artifacts");
      page["tasks"].push_back(std::move(task));
      last = changed + id;
    }
    page["totalSize"] = total;
    return page;
  }

  void answer(const char* field, Json value) {
    const std::string text = dump_json({{"jsonrpc", "2.0"}, {"id", id_}, {field, std::move(value)}});
    if (exchange_.status() == 0)
      exchange_.respond_json(200, text);
    else
      exchange_.write_body("data: " + text + "\n\n");
  }

  void fail(const RpcError& error) {
    const bool streaming = exchange_.status() != 0;
    answer("error", {{"code", static_cast<int>(error.code)}, {"message", error.what()}});
    if (streaming) exchange_.end_response();
  }

  A2aTasks& tasks_;
  HttpExchange& exchange_;
  Json id_;
};

}  // namespace

std::string agent_card(const ServedAgent& agent, const std::string& url) {
  const std::string description = agent.description.empty() ? "Carries out a task given in words." : agent.description;
  Json card = parse_json(R"({
    "capabilities": {"streaming": true, "pushNotifications": false},
    "defaultInputModes": ["text/plain", "application/json"],
    "defaultOutputModes": ["text/plain"],
    "securitySchemes": {"key": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
    "securityRequirements": [{"schemes": {"key": {"list": []}}}]})");
  card.update({{"name", agent.name}, {"description", description}, {"version", TERCET_VERSION}});
  card["supportedInterfaces"].push_back({{"url", url}, {"protocolBinding", "JSONRPC"}, {"protocolVersion", "1.0"}});
  card["skills"].push_back(
      {{"id", agent.name}, {"name", agent.name}, {"description", description}, {"tags", Json::array({"task"})}});
  return dump_json(card);
}

void serve_a2a_call(A2aTasks& tasks, HttpExchange& exchange) { A2aCall(tasks, exchange).serve(); }

}  // namespace tercet::agent
