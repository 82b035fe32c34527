#include <map>
#include <mutex>

#include "tools/mcp_session.h"
#include "tools/mcp_wire.h"
#include "tools/peer_call.h"
#include "tools/tool_source.h"

namespace tercet::agent {
namespace {

constexpr int kMaxToolPages = 1000;
constexpr int kMaxCallRounds = 16;
// The limit for calls should neither keep a program from starting, nor let a silent server hold up other work.
constexpr Milliseconds kLeastTimeToStart{60'000};
constexpr Milliseconds kTimeToGreet{20'000};

class McpSource final : public ToolSource {
 public:
  McpSource(McpConfig config, const NetworkPolicy& network)
      : config_(std::move(config)), http_(network, "the MCP server \"" + config_.name + '"') {
    if (config_.command.empty() == config_.url.empty())
      throw Error(Fault::invalid, http_.role() + " needs either a command or a url");
    if (local()) return;
    network.boundary.require(http_.role(), config_.url);
    credentials_ = bearer_from(config_.api_key_env, http_.role());
  }

  std::vector<ToolDescription> list() override { return fetch_tools({}); }

  ToolResult call(const ToolCall& call, const std::stop_token& stop) override {
    return outcome_of([&] {
      const Json arguments = parse_json(call.arguments, kMaxPeerJsonDepth);
      Json parameters = {{"name", call.name}, {"arguments", arguments}, {"_meta", {{kIdempotencyKeyField, call.id}}}};
      HttpHeaders headers{{"Idempotency-Key", call.id}, {"Mcp-Name", mcp_header_value(call.name)}};
      if (!local()) add_parameter_headers(schema_of(call.name, stop), arguments, headers);
      Json response = request("tools/call", parameters, headers, stop);
      for (int round = 1; round < kMaxCallRounds && asks_to_go_on(field_of(response, "result")); ++round) {
        parameters["requestState"] = response["result"]["requestState"];
        headers.set("Idempotency-Key", call.id + '.' + std::to_string(round));  // a key stands for one body
        try {
          response = request("tools/call", parameters, headers, stop);
        } catch (const Error& error) {
          throw NetworkError(error.what(), true);  // the first round was delivered
        }
      }
      return read_tool_response(response);
    });
  }

 private:
  bool local() const { return config_.url.empty(); }
  Milliseconds patience() const { return local() ? std::max(config_.timeout, kLeastTimeToStart) : kTimeToGreet; }

  static bool asks_to_go_on(const Json& result) {
    return text_of(result, "resultType") == "input_required" && result.contains("requestState") &&
           field_of(result, "inputRequests").empty();
  }

  std::shared_ptr<McpSession> session(const std::stop_token& stop) {
    const std::scoped_lock lock(mutex_);
    if (session_ && session_->alive()) return session_;
    session_.reset();
    const auto open = [this] {
      return local() ? open_stdio_transport(config_, http_.role())
                     : open_http_transport(config_.url, credentials_, http_);
    };
    try {
      before_the_call([&] {
        session_ = std::make_shared<McpSession>(open, local(), http_.role(), Clock::now() + patience(), stop);
      });
    } catch (const Error& error) {
      if (local() && connected_once_) throw NetworkError(error.what(), false);  // what ran before may run again
      throw;
    }
    connected_once_ = true;
    return session_;
  }

  // A server that has restarted refuses the old session, so a refusal earns one new one.
  Json request(const std::string& method, const Json& parameters, const HttpHeaders& headers,
               const std::stop_token& stop) {
    for (bool again = false;; again = true) {
      const std::shared_ptr<McpSession> used = session(stop);
      const Milliseconds limit = method == "tools/call" ? config_.timeout : patience();
      McpAnswer answer = used->request(method, parameters, headers, Clock::now() + limit, stop);
      if (!answer.refused || again) return std::move(answer.message);
      const std::scoped_lock lock(mutex_);
      if (session_ == used) session_.reset();
    }
  }

  std::vector<ToolDescription> fetch_tools(const std::stop_token& stop) {
    std::vector<ToolDescription> tools;
    std::map<std::string, Json> schemas;
    Json parameters = Json::object();
    for (int page = 0; page < kMaxToolPages; ++page) {
      const Json response = request("tools/list", parameters, {}, stop);
      const Json& result = field_of(response, "result");
      if (!field_of(result, "tools").is_array()) {
        const bool its_own_fault = field_of(field_of(response, "error"), "code") == -32603;
        throw Error(its_own_fault ? Fault::unavailable : Fault::invalid,
                    http_.role() + " did not list its tools: " + rpc_error_text(response));
      }
      for (const Json& tool : result["tools"]) {
        const std::string name = text_of(tool, "name");
        const Json schema = field_of(tool, "inputSchema").is_object() ? tool["inputSchema"] : Json{{"type", "object"}};
        if (!name.empty() && schemas.emplace(name, schema).second)
          tools.push_back({name, text_of(tool, "description"), dump_json(schema)});
      }
      if (text_of(result, "nextCursor").empty()) {
        const std::scoped_lock lock(mutex_);
        schemas_ = std::move(schemas);
        return tools;
      }
      parameters["cursor"] = result["nextCursor"];
    }
    throw Error(Fault::invalid, http_.role() + " has more than " + std::to_string(kMaxToolPages) + " pages of tools");
  }

  Json schema_of(const std::string& tool, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (schemas_.empty()) {
      lock.unlock();
      before_the_call([&] { fetch_tools(stop); });
      lock.lock();
    }
    return schemas_.contains(tool) ? schemas_.at(tool) : Json();
  }

  McpConfig config_;
  HttpClient http_;
  HttpHeaders credentials_;
  std::mutex mutex_;
  std::shared_ptr<McpSession> session_;
  bool connected_once_ = false;
  std::map<std::string, Json> schemas_;
};

}  // namespace

std::unique_ptr<ToolSource> make_mcp_source(const McpConfig& config, const NetworkPolicy& network) {
  return std::make_unique<McpSource>(config, network);
}

}  // namespace tercet::agent
