#include "cli/remote_process.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/terminal.h"
#include "common/encoding.h"
#include "os/environment.h"

namespace tercet::sandbox {
namespace {

// Connect frames each message of a stream with a byte of flags and a big-endian length.
constexpr std::size_t kEnvelopeBytes = 5;
constexpr char kEndOfStreamFlag = 2;

struct ProcessListener {
  std::function<void(int pid)> on_start;
  std::function<void(int descriptor, std::string_view bytes)> on_output;
  std::function<bool()> abandoned{};
};

Json pty_fields() {
  const winsize size = terminal_size();
  return {{"size", {{"cols", size.ws_col}, {"rows", size.ws_row}}}};
}

Transfer start_transfer(const GuestAccess& guest, const RemoteCommand& command, bool with_input) {
  const std::vector<std::string> rest(command.arguments.begin() + 1, command.arguments.end());
  Json message = {{"process", {{"cmd", command.arguments.front()}, {"args", rest}, {"envs", command.environment}}},
                  {"stdin", with_input}};
  if (!command.folder.empty()) message["process"]["cwd"] = command.folder;
  if (command.terminal) {
    const std::string kind = environment_value("TERM");
    message["pty"] = pty_fields();
    message["process"]["envs"].emplace("TERM", kind.empty() ? "xterm" : kind);
  }
  Transfer transfer = guest.call_transfer("process.Process/Start", message);
  transfer.headers.set("Content-Type", "application/connect+json");
  const std::uint32_t length = htonl(transfer.body.size());
  transfer.body.insert(0, '\0' + std::string(reinterpret_cast<const char*>(&length), sizeof length));
  return transfer;
}

// Follows the events of one process, as their bytes arrive.
class ProcessEvents {
 public:
  explicit ProcessEvents(const ProcessListener& listener) : listener_(listener) {}

  void take(std::string_view bytes) {
    pending_ += bytes;
    std::string_view rest = pending_;
    while (rest.size() >= kEnvelopeBytes) {
      std::uint32_t length = 0;
      std::memcpy(&length, &rest[1], sizeof length);
      length = ntohl(length);
      if (rest.size() - kEnvelopeBytes < length) break;
      const Json message = parse_json(rest.substr(kEnvelopeBytes, length));
      if ((rest[0] & kEndOfStreamFlag) == 0)
        take_event(message.value("event", Json::object()));
      else if (message.contains("error"))
        fail(message.at("error"));
      rest.remove_prefix(kEnvelopeBytes + length);
    }
    pending_.erase(0, pending_.size() - rest.size());
  }

  int status() const {
    if (!status_) throw Error(Fault::unavailable, "the sandbox went away before the command ended");
    return *status_;
  }

 private:
  void take_event(const Json& event) {
    if (event.contains("start")) {
      started_ = true;
      listener_.on_start(event.at("start").value("pid", 0));
    } else if (event.contains("data")) {
      for (const auto& [stream, text] : event.at("data").items())
        listener_.on_output(stream == "stderr" ? STDERR_FILENO : STDOUT_FILENO,
                            base64_decode(text.get_ref<const std::string&>()));
    } else if (event.contains("end")) {
      const Json& end = event.at("end");
      status_ = end.contains("signal") ? 128 + end.value("signal", 0) : end.value("exitCode", 0);
    }
  }

  void fail(const Json& error) {
    const std::string code = error.value("code", "");
    const std::string message = error.value("message", code);
    if (started_ || code == "unavailable" || code == "unauthenticated") throw Error(Fault::unavailable, message);
    listener_.on_output(STDERR_FILENO, "tercet sandbox: " + printable(message) + '\n');
    status_ = code == "not_found" ? 127 : 126;
  }

  const ProcessListener& listener_;
  std::string pending_;
  bool started_ = false;
  std::optional<int> status_;
};

int follow_process(Client& client, Transfer start, const ProcessListener& listener) {
  ProcessEvents events(listener);
  start.on_bytes = [&events](std::string_view bytes) { events.take(bytes); };
  start.abandoned = listener.abandoned;
  client.perform(start);
  return events.status();
}

// Passes this program's input and signals to a process in a guest.
class Attachment {
 public:
  Attachment(const GuestAccess& guest, int pid, bool terminal, SignalWatcher& signals)
      : guest_(guest), pid_(pid), terminal_(terminal), signals_(signals) {
    if (terminal) raw_.emplace();
    signals_.set_handler([this](int number) { pass_signal(number); });
    input_ = std::thread([this] { pass_input(); });
  }
  ~Attachment() {
    eventfd_write(ended_.get(), 1);
    signals_.set_handler({});
    input_.join();
  }

  void send_signal(int number) const { call_once("SendSignal", {{"signal", number}}); }
  bool given_up() const { return interruptions_ > 2; }

 private:
  // False if the process no longer takes it. How the process ended is told by its own stream.
  bool call(Client& client, const std::string& procedure, Json message, std::chrono::seconds limit = {}) const {
    message["process"]["pid"] = pid_;
    Transfer transfer = guest_.call_transfer("process.Process/" + procedure, message);
    transfer.abandoned = [this] { return wait_for(ended_.get(), POLLIN, Clock::now()); };
    transfer.limit = limit;
    try {
      client.perform(transfer);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  void call_once(const std::string& procedure, const Json& message) const {
    Client client(guest_.endpoint);
    call(client, procedure, message, std::chrono::seconds(5));
  }

  // The first is passed on, the second kills, and the third stops waiting.
  void pass_signal(int number) {
    if (number != SIGWINCH)
      send_signal(++interruptions_ == 1 ? number : SIGKILL);
    else if (terminal_)
      call_once("Update", {{"pty", pty_fields()}});
  }

  void pass_input() const {
    Client client(guest_.endpoint);
    const auto send = [&](std::string_view bytes) {
      return call(client, "SendInput", {{"input", {{terminal_ ? "pty" : "stdin", base64_encode(bytes)}}}});
    };
    std::array<pollfd, 2> events{{{STDIN_FILENO, POLLIN, 0}, {ended_.get(), POLLIN, 0}}};
    std::vector<char> block(std::size_t{256} << 10);
    for (;;) {
      if (poll(events.data(), events.size(), -1) < 0) continue;
      if (events[1].revents != 0) return;
      const ssize_t count = read(STDIN_FILENO, block.data(), block.size());
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
      if (count <= 0 || !send({block.data(), static_cast<std::size_t>(count)})) break;
    }
    if (terminal_)
      send("\x04");
    else
      call(client, "CloseStdin", Json::object());
  }

  const GuestAccess& guest_;
  int pid_;
  bool terminal_;
  SignalWatcher& signals_;
  std::optional<RawTerminal> raw_;
  Fd ended_{checked(eventfd(0, EFD_CLOEXEC), "make an event")};
  std::atomic<int> interruptions_ = 0;
  std::thread input_;
};

}  // namespace

int run_attached(const GuestAccess& guest, const RemoteCommand& command, SignalWatcher& signals, bool json) {
  if (signals.stop_signal() != 0) return 128 + signals.stop_signal();
  Client client(guest.endpoint);
  std::optional<Attachment> attachment;
  std::map<int, std::string> collected;
  bool reader_gone = false;
  const auto on_start = [&](int pid) {
    attachment.emplace(guest, pid, command.terminal, signals);
    if (signals.stop_signal() != 0) attachment->send_signal(signals.stop_signal());
  };
  const auto on_output = [&](int descriptor, std::string_view bytes) {
    if (json && !command.terminal) {
      collected[descriptor] += bytes;
      return;
    }
    try {
      write_all(descriptor, bytes);
    } catch (const Error& error) {
      if (attachment) attachment->send_signal(SIGKILL);
      reader_gone = error.fault() == Fault::unavailable;
      throw;
    }
  };
  const auto abandoned = [&] { return attachment && attachment->given_up(); };

  int status = 128 + SIGPIPE;
  try {
    status = follow_process(client, start_transfer(guest, command, true), {on_start, on_output, abandoned});
  } catch (const Error&) {
    if (abandoned()) return 128 + SIGINT;
    if (!reader_gone) throw;
  }
  attachment.reset();
  if (json)
    print_json({{"exitCode", status}, {"stdout", collected[STDOUT_FILENO]}, {"stderr", collected[STDERR_FILENO]}});
  return status;
}

void run_quietly(Client& client, const GuestAccess& guest, const std::vector<std::string>& arguments) {
  std::string output;
  const ProcessListener listener{[](int /*pid*/) {},
                                 [&output](int /*descriptor*/, std::string_view bytes) {
                                   if (output.size() < 1000) output += bytes;
                                 }};
  if (follow_process(client, start_transfer(guest, {arguments}, false), listener) != 0)
    throw Error(Fault::invalid, arguments.front() + " failed in the sandbox: " + std::string(trim_space(output)));
}

int exec_command(const std::string& id, const RemoteCommand& command, bool json) {
  Client client(Endpoint::from_environment());
  const GuestAccess guest = GuestAccess::look_up(client, id, command.user);
  SignalWatcher signals;
  return run_attached(guest, command, signals, json);
}

}  // namespace tercet::sandbox
