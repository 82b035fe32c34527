#pragma once

#include <sys/types.h>

#include <cstddef>
#include <deque>
#include <optional>
#include <string_view>
#include <vector>

#include "guest/channel.h"
#include "guest/loop.h"
#include "protocol/messages.h"

namespace tercet::sandbox::agent {

// A command, from its start until its last descendant has let go of its output.
//
// While anyone listens, it writes no faster than the slowest listener reads. While nobody does, the newest MiB of its
// output waits for the next listener. After its end is reported, what its descendants write is read and dropped.
class Process {
 public:
  Process(Loop& loop, wire::StartProcess start);

  const wire::Running& description() const { return description_; }
  pid_t pid() const { return static_cast<pid_t>(description_.pid); }
  bool running() const { return state_ == State::running; }
  bool ended() const { return state_ == State::ended; }
  bool has_open_output() const { return out_ || error_; }
  std::size_t unread_size() const { return unread_size_; }

  void add_listener(Channel& channel);
  void remove_listener(Channel& channel);

  void signal(int number) const;
  void resize(wire::TerminalSize size) const;
  // How many bytes it took. Writers take turns, so that their bytes do not mix.
  std::size_t feed(const Task& writer, bool terminal, std::string_view bytes);
  void stop_feeding(const Task& writer);
  void close_input();

  void on_exit(int status);
  void advance();

 private:
  enum class State : std::uint8_t { running, exited, ended };

  bool listeners_have_room() const;
  bool pump(Watched& from, wire::Source source);
  void keep_unread(wire::Source source, std::string_view bytes);
  void enforce_timeout();
  bool output_is_complete(bool drained);
  void report_end();

  Loop& loop_;
  wire::Running description_;
  bool terminal_;
  Deadline timeout_ = kNoDeadline;
  Watched input_;
  Watched out_;
  Watched error_;
  const Task* writer_ = nullptr;

  std::vector<Channel*> listeners_;
  std::deque<wire::Output> unread_;
  std::size_t unread_size_ = 0;
  Clock::time_point last_output_at_;
  int small_pieces_ = 0;  // in quick succession

  State state_ = State::running;
  wire::Ended end_;
  Clock::time_point exited_at_;
  std::size_t bytes_since_exit_ = 0;
};

}  // namespace tercet::sandbox::agent
