#include "model/model_client.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "link/http_client.h"
#include "model/chat_wire.h"
#include "model/model_process.h"

namespace tercet::agent {
namespace {

std::string bearer_token(const std::string& variable) {
  const char* value = secure_getenv(variable.c_str());
  const std::string key(trim_space(value == nullptr ? "" : value));
  if (key.empty()) throw Error(Fault::invalid, "the model's key is to be in " + variable + ", which is not set");
  if (!std::ranges::all_of(key, [](unsigned char byte) { return byte >= ' '; }))
    throw Error(Fault::invalid, "the model's key in " + variable + " has a control character");
  return "Bearer " + key;
}

ModelError reply_error(const HttpReply& reply) {
  return chat_error(reply.status, reply.body, reply.headers.get("Retry-After"));
}

}  // namespace

ModelClient::ModelClient(ModelConfig config, HttpClient& http) : config_(std::move(config)), http_(http) {
  if (!config_.name.empty()) name_ = config_.name;
}

ModelReply ModelClient::complete(const ModelRequest& request, const OnText& on_text, const Cancelled& cancelled) {
  try {
    return ask_or_start(request, on_text, cancelled);
  } catch (const NetworkError& error) {
    throw ModelError(ModelFailure::unreachable, error.what());
  } catch (const ModelError& error) {
    throw ModelError(error.failure(), http_.role() + " at " + Url(config_.url).origin() + " " + error.what(),
                     error.retry_after());
  }
}

ModelReply ModelClient::ask_or_start(const ModelRequest& request, const OnText& on_text, const Cancelled& cancelled) {
  const Deadline deadline = Clock::now() + config_.timeout;
  std::shared_ptr<ModelProcess> starting;
  std::optional<std::string> ending;
  bool spoke = false;
  const OnText relay = [&](std::string_view piece) {
    spoke = true;
    if (on_text) on_text(piece);
  };
  const auto may_wait = [&] { return !spoke && Clock::now() < deadline && !(cancelled && cancelled()); };
  while (true) {
    try {
      return ask(request, relay, cancelled);
    } catch (const NetworkError& error) {
      // The request was tried once more after our server ended, since another process may have taken the port first.
      if (ending) throw ModelError(ModelFailure::rejected, "did not start: " + config_.command[0] + " " + *ending);
      if (config_.command.empty() || error.maybe_delivered() || !may_wait()) throw;
      if (!starting) starting = start_server();
    } catch (const ModelError& error) {
      if (!starting || ending || error.failure() != ModelFailure::busy || !may_wait()) throw;
    }
    ending = starting->ending(Clock::now() + std::chrono::milliseconds(100));
  }
}

ModelReply ModelClient::ask(const ModelRequest& request, const OnText& on_text, const Cancelled& cancelled) {
  HttpCall call = prepare("chat/completions", cancelled);
  call.method = "POST";
  call.headers.add("Content-Type", "application/json");
  if (!request.key.empty()) call.headers.add("Idempotency-Key", request.key);
  call.body = encode_chat_request(request, config_, model_name(cancelled));

  ReplyAssembler assembler;
  const auto take = [&](std::string_view json) {
    if (const std::string text = assembler.add(json); !text.empty()) on_text(text);
  };
  const HttpReply reply = http_.events(call, [&](const ServerEvent& event) {
    const std::string_view data = trim_space(event.data);
    if (event.type == "error") throw chat_error(0, data);
    if (data == "[DONE]") {
      assembler.mark_done();
      return false;
    }
    if (event.type == "message" && !data.empty()) take(data);
    return true;
  });
  if (!reply.ok()) throw reply_error(reply);
  if (!reply.is_event_stream()) {
    take(reply.body);
    assembler.mark_done();
  }
  return std::move(assembler).finish();
}

HttpCall ModelClient::prepare(std::string_view path, const Cancelled& cancelled) const {
  HttpCall call{
      .url = model_endpoint(config_.url, path), .timeout = config_.timeout, .repeatable = true, .cancelled = cancelled};
  if (!config_.api_key_env.empty()) call.headers.add("Authorization", bearer_token(config_.api_key_env));
  return call;
}

// vLLM and Ollama insist on a name. A server that lists no models has one, and ignores it.
std::string ModelClient::model_name(const Cancelled& cancelled) {
  if (const std::scoped_lock lock(mutex_); name_) return *name_;
  const HttpReply reply = http_.send(prepare("models", cancelled));
  if (reply.status >= 400 && reply_error(reply).failure() == ModelFailure::busy) throw reply_error(reply);
  const Json listing = Json::parse(reply.body, nullptr, false);
  const Json::json_pointer first("/data/0/id");
  const std::scoped_lock lock(mutex_);
  return name_.emplace(listing.contains(first) && listing[first].is_string() ? listing[first].get<std::string>()
                                                                             : "default");
}

std::shared_ptr<ModelProcess> ModelClient::start_server() {
  const std::scoped_lock lock(mutex_);
  if (!server_ || server_->ending(Clock::now()))
    server_ = std::make_shared<ModelProcess>(config_.command, config_.folder);
  return server_;
}

}  // namespace tercet::agent
