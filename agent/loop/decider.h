#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "loop/guidance.h"

namespace tercet::agent {

// One thing to ask of a model, apart from the conversation.
struct Question {
  Frame frame;
  std::vector<ToolDescription> tools;
  std::string reply_schema;
  bool must_call = false;
  std::int64_t attempt = 0;
};

struct Consulted {
  ModelReply reply;
  std::string by;
};

// What the decider needs from outside.
struct Counsel {
  std::function<Consulted(const Question&)> ask;
  std::function<void(const Rejected&)> on_rejected;
  std::function<void(const std::string&)> notice;
};

struct Offer {
  std::vector<ToolDescription> tools;
  std::vector<std::string> missing;  // links whose tools are not known yet
};

// Chooses a run's next step: by the budget, then a rule, then the model, whose reply is checked and repaired.
// It changes nothing, so a crash while it thinks costs only time.
class Decider {
 public:
  Decider(const AgentConfig& agent, const Guidance& guidance, const RunState& state, Offer offer, Counsel counsel);

  // An event that begins a step, or Stopped. Nothing if the step needs a tool from a missing link.
  std::optional<Event> decide();

 private:
  struct Verdict {
    std::optional<Event> event;  // or else
    std::string problem;
  };
  using Judge = std::function<Verdict(Consulted&, Question&)>;

  std::optional<Event> by_rule() const;
  std::optional<Event> consult(Question question, const Judge& judge);
  Question question_for_step() const;
  Question question_for_plan() const;
  Verdict judge_plan(const ModelReply& reply) const;
  Verdict judge_calls(Consulted& consulted, Question& question) const;
  Verdict judge_answer(const Consulted& consulted, const Question& question) const;
  bool needs_plan() const;
  bool lacks(const std::string& tool, const std::string& user) const;
  Event give_up(const std::string& reason) const;

  const AgentConfig& agent_;
  const Guidance& guidance_;
  const RunState& state_;
  Offer offer_;
  Counsel counsel_;
  bool helped_;
};

}  // namespace tercet::agent
