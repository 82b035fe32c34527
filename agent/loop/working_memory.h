#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "loop/types.h"

namespace tercet::agent {

inline constexpr const char* kReadResultTool = "read_result";

// What goes around the conversation in one request.
struct Frame {
  std::string instructions;
  std::string task;
  std::string standing;           // repeated after the task once turns are left out: the plan, later instructions
  std::vector<Message> question;  // after the conversation, and not part of it
  bool can_read_results = false;  // the model has kReadResultTool
};

struct Prompt {
  std::vector<Message> messages;
  std::int64_t tokens = 0;  // estimated

  void add(Message message);
};

// The recent turns of a conversation, and a line for each of some older ones. Its size does not grow with the run.
class WorkingMemory {
 public:
  // `capacity` is the most tokens that will be asked of `render`.
  explicit WorkingMemory(std::int64_t capacity) : capacity_(capacity) {}

  // A turn is shown or left out as a whole, so a call never loses its result. `record` is the message's place in the
  // log, where all of a shortened one can be read.
  void begin_turn(Message message);
  void add(Message message, std::int64_t record = 0);

  // Messages of at most `budget` estimated tokens. Fault::invalid if the frame alone leaves no room.
  Prompt render(const Frame& frame, std::int64_t budget) const;

  bool has_long_result() const;
  std::vector<std::string_view> evidence() const;  // what tools and the user said in the turns that are held

 private:
  struct Held {
    Message message;
    std::int64_t tokens;
    std::int64_t record;
  };
  struct Turn {
    std::vector<Held> messages;
    std::int64_t tokens = 0;
  };

  static std::string digest_of(const Turn& turn);
  static std::vector<Message> cut_down(const Turn& turn, std::int64_t limit, bool can_read);
  static void show(const Turn& turn, std::int64_t limit, bool can_read, Prompt& prompt);
  std::int64_t weight(const Turn& turn) const;
  std::size_t first_that_fits(std::int64_t room, std::int64_t limit) const;
  std::string digest_before(std::size_t first, std::int64_t budget) const;

  std::int64_t capacity_;
  std::deque<Turn> turns_;
  std::int64_t weight_ = 0;
  std::size_t forgotten_ = 0;
  std::deque<std::string> digests_;  // of the last of the forgotten
};

}  // namespace tercet::agent
