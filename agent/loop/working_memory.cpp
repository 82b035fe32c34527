#include "loop/working_memory.h"

#include <algorithm>
#include <bit>

#include "common/error.h"
#include "loop/tokens.h"
#include "loop/wording.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kDigestsKept = 64;
constexpr std::int64_t kLeastRoom = 96;
constexpr std::int64_t kDigestHeadingTokens = 40;
constexpr std::int64_t kOmissionNoteTokens = 56;

std::string shortened(const std::string& text, std::int64_t tokens, std::int64_t readable_record) {
  if (tokens < 2 * kOmissionNoteTokens) return std::string(head_within(text, tokens - 3)) + (tokens < 3 ? "" : "...");
  tokens -= kOmissionNoteTokens;
  const std::string_view head = head_within(text, tokens - tokens / 4);
  const std::string_view tail = tail_within(std::string_view(text).substr(head.size()), tokens / 4);
  std::string note = "\n[" + std::to_string(text.size() - head.size() - tail.size()) + " bytes left out";
  if (readable_record > 0) {
    note += std::string("; see ") + kReadResultTool + " with record " + std::to_string(readable_record) +
            " and offset " + std::to_string(head.size());
  }
  return std::string(head).append(note).append("]\n").append(tail);
}

// The largest size such that cutting everything longer down to it brings the sum within `room`.
std::int64_t fair_share(std::vector<std::int64_t> sizes, std::int64_t room) {
  std::ranges::sort(sizes);
  std::int64_t left = std::ssize(sizes);
  for (const std::int64_t size : sizes) {
    if (size * left > room) return room / left;
    room -= size;
    --left;
  }
  return sizes.back();
}

}  // namespace

void Prompt::add(Message message) {
  tokens += estimate_tokens(message);
  messages.push_back(std::move(message));
}

std::int64_t WorkingMemory::weight(const Turn& turn) const { return std::min(turn.tokens, capacity_ / 8 + 1); }

void WorkingMemory::begin_turn(Message message) {
  while (turns_.size() > 1 && weight_ - weight(turns_.front()) > capacity_) {
    weight_ -= weight(turns_.front());
    digests_.push_back(digest_of(turns_.front()));
    if (digests_.size() > kDigestsKept) digests_.pop_front();
    turns_.pop_front();
    ++forgotten_;
  }
  turns_.emplace_back();
  add(std::move(message));
}

void WorkingMemory::add(Message message, std::int64_t record) {
  Turn& turn = turns_.back();
  const std::int64_t tokens = estimate_tokens(message);
  weight_ -= weight(turn);
  turn.tokens += tokens;
  weight_ += weight(turn);
  turn.messages.push_back({std::move(message), tokens, record});
}

bool WorkingMemory::has_long_result() const {
  return std::ranges::any_of(turns_, [this](const Turn& turn) { return turn.tokens > capacity_ / 2; });
}

std::vector<std::string_view> WorkingMemory::evidence() const {
  std::vector<std::string_view> texts;
  for (const Turn& turn : turns_) {
    for (const Held& held : turn.messages) {
      if (held.message.role != Role::assistant) texts.emplace_back(held.message.content);
    }
  }
  return texts;
}

std::string WorkingMemory::digest_of(const Turn& turn) {
  const Message& first = turn.messages.front().message;
  if (first.calls.empty()) return "- " + one_line(first.content, 120);
  const ToolCall& call = first.calls.front();
  std::string line = "- " + call.name + " " + one_line(call.arguments, 60);
  if (turn.messages.size() > 1) line += " gave " + one_line(turn.messages[1].message.content, 80);
  return first.calls.size() > 1 ? line + " (and " + std::to_string(first.calls.size() - 1) + " more calls)" : line;
}

// Nothing if even the turn's bare calls are too long.
std::vector<Message> WorkingMemory::cut_down(const Turn& turn, std::int64_t limit, bool can_read) {
  std::vector<Message> messages;
  messages.reserve(turn.messages.size());
  std::vector<std::int64_t> sizes;
  std::int64_t room = limit;
  for (const Held& held : turn.messages) {
    Message bare{.role = held.message.role, .calls = held.message.calls, .call_id = held.message.call_id};
    sizes.push_back(held.tokens - estimate_tokens(bare));
    for (ToolCall& call : bare.calls) {
      if (estimate_tokens(call.arguments) * std::ssize(bare.calls) > limit / 2) call.arguments = R"({"left_out":true})";
    }
    room -= estimate_tokens(bare);
    messages.push_back(std::move(bare));
  }
  if (room < 0) return {};
  const std::int64_t share = fair_share(sizes, room);
  for (std::size_t index = 0; index < messages.size(); ++index) {
    const Held& held = turn.messages[index];
    messages[index].content = sizes[index] <= share
                                  ? held.message.content
                                  : shortened(held.message.content, share, can_read ? held.record : 0);
  }
  return messages;
}

void WorkingMemory::show(const Turn& turn, std::int64_t limit, bool can_read, Prompt& prompt) {
  if (turn.tokens <= limit) {
    for (const Held& held : turn.messages) prompt.messages.push_back(held.message);
    prompt.tokens += turn.tokens;
    return;
  }
  std::vector<Message> messages = cut_down(turn, limit, can_read);
  if (messages.empty()) {
    const std::string digest(head_within(digest_of(turn), limit - kTokensPerMessage));
    if (!digest.empty()) prompt.add({.content = digest});
  }
  for (Message& message : messages) prompt.add(std::move(message));
}

std::size_t WorkingMemory::first_that_fits(std::int64_t room, std::int64_t limit) const {
  std::size_t first = turns_.size();
  for (; first > 0; --first) {
    room -= std::min(turns_[first - 1].tokens, limit);
    if (room < 0) break;
  }
  return first;
}

std::string WorkingMemory::digest_before(std::size_t first, std::int64_t budget) const {
  std::string lines;
  for (std::size_t index = digests_.size() + first; index > 0; --index) {
    const std::string line =
        "\n" + (index > digests_.size() ? digest_of(turns_[index - digests_.size() - 1]) : digests_[index - 1]);
    budget -= estimate_tokens(line);
    if (budget < 0) break;
    lines.insert(0, line);
  }
  return "\n\n" + std::to_string(forgotten_ + first) + " earlier steps are done and no longer shown." +
         (lines.empty() ? "" : " The last of them:" + lines);
}

Prompt WorkingMemory::render(const Frame& frame, std::int64_t budget) const {
  Prompt prompt;
  if (!frame.instructions.empty()) prompt.add({.role = Role::system, .content = frame.instructions});
  Message task{.content = frame.task};
  std::int64_t room = budget - prompt.tokens - estimate_tokens(task);
  if (room < kLeastRoom) {
    throw Error(Fault::invalid, "the task, the instructions and the tools' descriptions need about " +
                                    std::to_string(kLeastRoom - room) +
                                    " tokens more than the model's context has; raise context_tokens, and the server's "
                                    "own, or offer fewer tools");
  }

  Turn asked;
  for (const Message& message : frame.question) {
    asked.messages.push_back({message, estimate_tokens(message), 0});
    asked.tokens += asked.messages.back().tokens;
  }
  Prompt question;
  show(asked, room / 3, false, question);
  room -= question.tokens;

  // With little room, a turn may have nearly all of it.
  std::int64_t limit = std::min(capacity_ / 2, room);
  std::size_t first = first_that_fits(room, limit);
  if (first > 0 || forgotten_ > 0) {
    const std::int64_t digest_budget = room / 8;
    const std::string standing = "\n\n" + std::string(head_within(frame.standing, room / 4));
    room -= digest_budget + kDigestHeadingTokens + estimate_tokens(standing);
    limit = std::max<std::int64_t>(std::min(limit, room), 1);
    first = first_that_fits(room, limit);
    // The start moves in strides, so that the server's cache of the prompt lasts for many steps.
    const std::size_t stride = std::bit_floor(std::max<std::size_t>((turns_.size() - first) / 4, 1));
    first += (stride - (forgotten_ + first) % stride) % stride;
    task.content += (frame.standing.empty() ? "" : standing) + digest_before(first, digest_budget);
  }
  prompt.messages.reserve(2 * (turns_.size() - first) + 4);
  prompt.add(std::move(task));
  for (; first < turns_.size(); ++first) show(turns_[first], limit, frame.can_read_results, prompt);
  for (Message& message : question.messages) prompt.add(std::move(message));
  return prompt;
}

}  // namespace tercet::agent
