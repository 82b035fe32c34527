#include "guest/process.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "guest/launch.h"

namespace tercet::sandbox::agent {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t kMaxUnread = std::size_t{1} << 20;
constexpr std::size_t kSmallPiece = std::size_t{16} << 10;

// A descendant may hold the output open for ever, or may be a `tee` that is about to finish. So after the exit, output
// still counts until it pauses, or for a time, or up to a size that is more than the pipes can have held.
constexpr milliseconds kPauseAfterExit{200};
constexpr milliseconds kTimeAfterExit{2000};
constexpr std::size_t kBytesAfterExit = std::size_t{4} << 20;

[[noreturn]] void refuse_input(const std::string& why) { throw wire::Refusal(wire::Problem::state, why); }

}  // namespace

Process::Process(Loop& loop, wire::StartProcess start) : loop_(loop), terminal_(start.terminal.has_value()) {
  Launched launched = launch(start);
  description_ = {static_cast<std::uint32_t>(launched.pid), std::move(start.command), std::move(start.tag)};
  if (start.timeout_ms > 0) timeout_ = Clock::now() + milliseconds(start.timeout_ms);
  out_ = Watched(loop, std::move(launched.out));
  if (launched.error) error_ = Watched(loop, std::move(launched.error));
  if (launched.input) input_ = Watched(loop, std::move(launched.input));
  loop.turn_again();
}

void Process::add_listener(Channel& channel) {
  channel.reply(wire::Started{description_.pid});
  for (const wire::Output& output : unread_) channel.send_output(output.source, output.bytes);
  unread_.clear();
  unread_size_ = 0;
  if (ended())
    channel.finish(end_);
  else
    listeners_.push_back(&channel);
}

void Process::remove_listener(Channel& channel) {
  std::erase(listeners_, &channel);
  loop_.turn_again();
}

void Process::signal(int number) const { checked(kill(pid(), number), "signal a process"); }

void Process::resize(wire::TerminalSize size) const {
  if (!terminal_ || !input_) refuse_input("the process has no terminal");
  resize_terminal(input_.get(), size);
}

std::size_t Process::feed(const Task& writer, bool terminal, std::string_view bytes) {
  if (terminal != terminal_)
    refuse_input(terminal_ ? "the process has a terminal: send input there, not to stdin"
                           : "the process has no terminal");
  if (!input_) refuse_input("stdin not enabled or closed");
  if (writer_ != nullptr && writer_ != &writer) return 0;
  writer_ = &writer;
  const auto written = input_.write(bytes);
  if (!written) {
    input_.close();
    refuse_input("the process no longer reads its input");
  }
  return *written;
}

void Process::stop_feeding(const Task& writer) {
  if (writer_ == &writer) writer_ = nullptr;
}

void Process::close_input() {
  if (terminal_) refuse_input("cannot close a terminal's input: send Ctrl+D (0x04) instead");
  input_.close();
}

void Process::on_exit(int status) {
  state_ = State::exited;
  end_.code = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
  end_.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  exited_at_ = last_output_at_ = Clock::now();
  input_.close();
}

void Process::advance() {
  if (running()) enforce_timeout();
  if (!listeners_have_room()) return;
  const bool read_out = pump(out_, terminal_ ? wire::Source::terminal : wire::Source::out);
  const bool read_error = pump(error_, wire::Source::error);
  if (state_ == State::exited && output_is_complete(!read_out && !read_error)) report_end();
}

bool Process::listeners_have_room() const { return std::ranges::all_of(listeners_, &Channel::has_room); }

bool Process::pump(Watched& from, wire::Source source) {
  const auto bytes = from.read();
  if (!bytes) return false;
  if (bytes->empty()) {
    from.close();
    return false;
  }
  if (listeners_.empty() && !ended()) keep_unread(source, *bytes);
  for (Channel* listener : listeners_) listener->send_output(source, *bytes);
  if (!running()) bytes_since_exit_ += bytes->size();

  const auto now = Clock::now();
  // A terminal holds too little to wait for more.
  const bool small = !terminal_ && bytes->size() < kSmallPiece && now - last_output_at_ < milliseconds(10);
  small_pieces_ = small ? std::min(small_pieces_ + 1, 4) : 0;
  if (small_pieces_ == 4) loop_.let_output_gather();
  last_output_at_ = now;
  return true;
}

void Process::keep_unread(wire::Source source, std::string_view bytes) {
  if (unread_.empty() || unread_.back().source != source || unread_.back().bytes.size() >= kSmallPiece) {
    unread_.push_back({source, {}});
    unread_size_ += sizeof(wire::Output);
  }
  unread_.back().bytes.append(bytes);
  unread_size_ += bytes.size();
  while (unread_size_ - unread_.front().bytes.size() - sizeof(wire::Output) >= kMaxUnread) {
    unread_size_ -= unread_.front().bytes.size() + sizeof(wire::Output);
    unread_.pop_front();
  }
}

void Process::enforce_timeout() {
  if (timeout_ == kNoDeadline) return;
  if (Clock::now() >= timeout_) {
    kill(pid(), SIGKILL);
    end_.timed_out = true;
    timeout_ = kNoDeadline;
  }
  loop_.wake_at(timeout_);
}

bool Process::output_is_complete(bool drained) {
  if (!has_open_output() || bytes_since_exit_ > kBytesAfterExit) return true;
  if (!drained) return false;
  const Deadline deadline = std::min(last_output_at_ + kPauseAfterExit, exited_at_ + kTimeAfterExit);
  loop_.wake_at(deadline);
  return Clock::now() >= deadline;
}

void Process::report_end() {
  state_ = State::ended;
  for (Channel* listener : listeners_) listener->finish(end_);
  listeners_.clear();
  description_.command = {};
  if (terminal_) out_.close();
}

}  // namespace tercet::sandbox::agent
