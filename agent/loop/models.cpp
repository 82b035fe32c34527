#include "loop/models.h"

#include <algorithm>

#include "loop/constrained.h"
#include "loop/tokens.h"

namespace tercet::agent {
namespace {

constexpr int kMaxOverflows = 6;
constexpr double kShrinkOnOverflow = 0.7;
constexpr std::int64_t kTemplateTokens = 32;
constexpr std::int64_t kTelltalePrompt = 512;  // in a shorter one, the template's own words outweigh ours

}  // namespace

Models::Models(const Config& config, const NetworkPolicy& network, Links& links, ModelFunction function)
    : links_(links), patience_(config.link.patience), function_(std::move(function)) {
  for (const ModelConfig& settings : config.models) {
    const std::size_t index = models_.size();
    Model& model = *models_.emplace_back(std::make_unique<Model>());
    model.config = settings;
    model.config.folder = config.folder;
    model.link = index == 0 ? "model" : "fallback_model:" + std::to_string(index);
    if (function_) break;
    if (settings.url.empty()) throw Error(Fault::invalid, "there is no model: give --model-url, or url under [model]");
    const std::string role = index == 0 ? "the model" : "fallback model " + std::to_string(index);
    network.boundary.require(role, settings.url);
    model.http = std::make_unique<HttpClient>(network, role);
    model.client = std::make_unique<ModelClient>(model.config, *model.http);
  }
}

std::int64_t Models::largest_prompt() const {
  std::int64_t largest = 0;
  for (const auto& model : models_) {
    largest = std::max(largest, model->config.context_tokens - model->config.reply_tokens);
  }
  return largest;
}

Models::Sized Models::request_for(const Model& model, const WorkingMemory& memory, const Question& question) {
  const ModelConfig& config = model.config;
  ModelRequest request{.tools = question.tools, .reply_schema = question.reply_schema};
  const auto prompt = static_cast<double>(config.context_tokens - config.reply_tokens) / model.correction;
  const std::int64_t fixed = estimate_tokens(config.constrained ? constrained_request(request, false) : request);
  Prompt rendered = memory.render(question.frame, static_cast<std::int64_t>(prompt) - fixed - kTemplateTokens);
  request.messages = std::move(rendered.messages);
  if (config.constrained) request = constrained_request(request, question.must_call);
  return {std::move(request), fixed + rendered.tokens};
}

ModelReply Models::ask_one(Model& model, const WorkingMemory& memory, const Question& question, const std::string& key,
                           const RunOptions& options) {
  const auto prompt = static_cast<double>(model.config.context_tokens - model.config.reply_tokens);
  for (int overflows = 0;; ++overflows) {
    auto [request, estimate] = request_for(model, memory, question);
    request.key = key + (overflows > 0 ? "-" + std::to_string(overflows) : "");
    try {
      const auto stopped = [&options] { return options.stop.stop_requested(); };
      ModelReply reply = function_ ? function_(request) : model.client->complete(request, options.on_text, stopped);
      if (reply.prompt_tokens == 0) {
        reply.prompt_tokens = estimate;
        reply.reply_tokens = estimate_tokens(Message{.content = reply.content, .calls = reply.calls});
      } else if (estimate >= kTelltalePrompt) {
        const double ratio = static_cast<double>(reply.prompt_tokens) / static_cast<double>(estimate);
        model.correction = std::max(model.correction.load(), std::min(ratio, 2.0));
      }
      if (model.config.constrained && !question.tools.empty()) return unconstrained_reply(std::move(reply));
      return reply;
    } catch (const ModelError& error) {
      if (error.failure() == ModelFailure::unparsed_output) return {.prompt_tokens = estimate};
      if (error.failure() != ModelFailure::context_overflow || overflows == kMaxOverflows) throw;
      model.correction = prompt / (static_cast<double>(estimate) * kShrinkOnOverflow);
      if (options.on_event) {
        options.on_event(
            {.kind = "notice", .summary = "the model's context is smaller than context_tokens says; sending less"});
      }
    }
  }
}

Consulted Models::ask(const WorkingMemory& memory, const Question& question, const std::string& key,
                      const RunOptions& options) {
  if (function_) return {ask_one(*models_[0], memory, question, key, options), "model"};
  const auto next_attempt = [this](const Model& model) {
    return std::max(links_.next_attempt(model.link), model.not_before.load());
  };
  std::optional<Deadline> give_up;
  while (true) {
    Deadline soonest = kNoDeadline;
    for (const auto& model : models_) {
      try {
        if (next_attempt(*model) <= Clock::now()) {
          Consulted consulted{ask_one(*model, memory, question, key, options), model->link};
          links_.succeeded(model->link);
          return consulted;
        }
      } catch (const ModelError& error) {
        if (options.stop.stop_requested()) throw Halt(RunStatus::interrupted, "it was asked to stop");
        if (error.fault() != Fault::unavailable) throw;
        links_.failed(model->link, error.what());
        model->not_before = Clock::now() + error.retry_after().value_or(std::chrono::seconds(0));
      }
      soonest = std::min(soonest, next_attempt(*model));
    }
    if (!give_up) give_up = Clock::now() + patience_;
    if (soonest > *give_up) throw Halt(RunStatus::waiting, "no model answers: " + links_.cause(models_[0]->link));
    if (!sleep_until(soonest, options.stop)) throw Halt(RunStatus::interrupted, "it was asked to stop");
  }
}

}  // namespace tercet::agent
