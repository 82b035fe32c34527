#include <array>
#include <csignal>
#include <cstring>
#include <nlohmann/json.hpp>

#include "api/envd/connect.h"
#include "common/encoding.h"

namespace tercet::sandbox::envd {
namespace {

Fields required_message(const Fields& parent, std::string_view name) {
  const auto child = parent.message(name);
  if (!child) throw Error(Fault::invalid, "'" + std::string(name) + "' is missing");
  return *child;
}

wire::Selector selector_in(const Fields& request) {
  const Fields process = required_message(request, "process");
  const auto pid = process.number("pid");
  const auto tag = process.text("tag");
  if (pid.has_value() == tag.has_value()) throw Error(Fault::invalid, "'process' must have either a pid or a tag");
  return {pid.value_or(0), tag};
}

std::optional<wire::TerminalSize> terminal_in(const Fields& request) {
  const auto terminal = request.message("pty");
  if (!terminal) return std::nullopt;
  const auto size = terminal->message("size");
  if (!size) return wire::TerminalSize{};
  return wire::TerminalSize{static_cast<std::uint16_t>(size->number("cols", UINT16_MAX).value_or(0)),
                            static_cast<std::uint16_t>(size->number("rows", UINT16_MAX).value_or(0))};
}

std::string output_event(const wire::Output& output) {
  constexpr std::array<const char*, 3> kFields{"stdout", "stderr", "pty"};
  return std::string(R"({"event":{"data":{")") + kFields.at(static_cast<std::size_t>(output.source)) + R"(":")" +
         base64_encode(output.bytes) + R"("}}})";
}

// In the words that E2B's own server uses, which programs may look for.
std::string status_of_ending(const wire::Ended& ended) {
  if (ended.signal == 0) return "exit status " + std::to_string(ended.code);
  const char* signal = sigdescr_np(ended.signal);
  return "signal: " + (signal != nullptr ? lower_case(signal) : std::to_string(ended.signal));
}

std::string end_event(const wire::Ended& ended) {
  const bool exited = ended.signal == 0;
  const std::string status = status_of_ending(ended);
  Json end{{"exitCode", exited ? ended.code : -1}, {"exited", exited}, {"status", status}};
  if (!exited || ended.code != 0) end["error"] = status;
  if (!exited) end["signal"] = ended.signal;
  return dump_json({{"event", {{"end", end}}}});
}

// As it was typed: the SDKs wrap each command in a shell.
std::string command_line_of(const wire::Command& command) {
  const std::vector<std::string>& words = command.arguments;
  if (command.program == "/bin/bash" && words.size() == 3 && words[0] == "-l" && words[1] == "-c") return words[2];
  std::string line = command.program;
  for (const std::string& word : words)
    line += ' ' + (!word.empty() && percent_encode(word) == word ? word : shell_word(word));
  return line;
}

void stream_process_events(Rpc& rpc, const wire::Request& request) {
  constexpr std::array kKinds{OutputKind::out, OutputKind::err, OutputKind::terminal};
  GuestCall call = rpc.call(request);
  const std::uint32_t pid = rpc.expect<wire::Started>(call).pid;
  OutputLog::Recorder recorder(*rpc.guest().output, pid);
  const auto* start = std::get_if<wire::StartProcess>(&request);
  if (start != nullptr) recorder.add(OutputKind::command, command_line_of(start->command));
  rpc.send(dump_json({{"event", {{"start", {{"pid", pid}}}}}}));
  for (;;) {
    wire::Reply reply = rpc.next_with_keepalive(call, R"({"event":{"keepalive":{}}})");
    if (const auto* ended = std::get_if<wire::Ended>(&reply)) {
      recorder.add(OutputKind::ending, ended->timed_out ? "timed out" : status_of_ending(*ended));
      // The guest's timer and ours run out together, and either may be first.
      if (ended->timed_out && start != nullptr) throw DeadlineExceeded();
      rpc.send(end_event(*ended));
      return;
    }
    const auto output = GuestCall::as<wire::Output>(std::move(reply));
    recorder.add(kKinds.at(static_cast<std::size_t>(output.source)), output.bytes);
    rpc.send(output_event(output));
  }
}

void start_process(Rpc& rpc, const Fields& request) {
  const Fields process = required_message(request, "process");
  wire::Command command{process.text("cmd").value_or(""), process.texts("args"), process.text_map("envs"),
                        process.text("cwd")};
  if (command.program.empty()) throw Error(Fault::invalid, "'cmd' is missing");
  stream_process_events(
      rpc, wire::StartProcess{rpc.authorized_caller(), std::move(command), rpc.environment(), request.text("tag"),
                              terminal_in(request), request.flag("stdin").value_or(true),
                              static_cast<std::uint64_t>(rpc.timeout().count())});
}

void connect_process(Rpc& rpc, const Fields& request) {
  stream_process_events(rpc, wire::ConnectProcess{selector_in(request)});
}

void list_processes(Rpc& rpc, const Fields& /*request*/) {
  GuestCall call = rpc.call(wire::ListProcesses{});
  rpc.send_list("processes", [&]() -> std::optional<std::string> {
    const auto running = rpc.next_item<wire::Running>(call);
    if (!running) return std::nullopt;
    const wire::Command& command = running->command;
    Json config{{"cmd", command.program},
                {"args", command.arguments},
                {"envs", Labels(command.environment.begin(), command.environment.end())}};
    if (command.folder) config["cwd"] = *command.folder;
    Json process{{"config", config}, {"pid", running->pid}};
    if (running->tag) process["tag"] = *running->tag;
    return dump_json(process);
  });
}

void update_process(Rpc& rpc, const Fields& request) {
  if (const auto size = terminal_in(request)) rpc.ask<wire::Done>(wire::ResizeTerminal{selector_in(request), *size});
  rpc.send("{}");
}

void feed_process(Rpc& rpc, const wire::Selector& process, const Fields& input) {
  const auto typed = input.text("pty");
  const auto piped = input.text("stdin");
  if (typed.has_value() == piped.has_value()) throw Error(Fault::invalid, "'input' must have either stdin or pty");
  const std::string bytes = base64_decode(typed ? *typed : piped.value_or(""));
  GuestCall call = rpc.call(wire::FeedProcess{process, typed.has_value()});
  rpc.write(call, bytes);
  call.finish_writing();
  rpc.expect<wire::Done>(call);
}

void send_input(Rpc& rpc, const Fields& request) {
  feed_process(rpc, selector_in(request), required_message(request, "input"));
  rpc.send("{}");
}

void stream_input(Rpc& rpc, const Fields& first) {
  wire::Selector process = selector_in(required_message(first, "start"));
  for (Json message; rpc.receive(message);) {
    const Fields event(message);
    if (const auto start = event.message("start")) process = selector_in(*start);
    if (const auto data = event.message("data")) feed_process(rpc, process, required_message(*data, "input"));
  }
  rpc.send("{}");
}

std::uint8_t signal_in(const Fields& request) {
  const Json* signal = request.find("signal");
  if (signal != nullptr && *signal == "SIGNAL_SIGKILL") return SIGKILL;
  if (signal != nullptr && *signal == "SIGNAL_SIGTERM") return SIGTERM;
  if (signal != nullptr && signal->is_number_unsigned() && *signal >= 1 && *signal <= 64)
    return signal->get<std::uint8_t>();
  throw Error(Fault::invalid, "'signal' must be SIGNAL_SIGTERM, SIGNAL_SIGKILL or a number from 1 to 64");
}

void send_signal(Rpc& rpc, const Fields& request) {
  rpc.ask<wire::Done>(wire::SignalProcess{selector_in(request), signal_in(request)});
  rpc.send("{}");
}

void close_stdin(Rpc& rpc, const Fields& request) {
  rpc.ask<wire::Done>(wire::CloseInput{selector_in(request)});
  rpc.send("{}");
}

}  // namespace

std::span<const Rpc::Method> process_methods() {
  static constexpr std::array<Rpc::Method, 8> kMethods{{
      {"/process.Process/Start", true, start_process},
      {"/process.Process/Connect", true, connect_process},
      {"/process.Process/List", false, list_processes},
      {"/process.Process/Update", false, update_process},
      {"/process.Process/SendInput", false, send_input},
      {"/process.Process/StreamInput", true, stream_input},
      {"/process.Process/SendSignal", false, send_signal},
      {"/process.Process/CloseStdin", false, close_stdin},
  }};
  return kMethods;
}

}  // namespace tercet::sandbox::envd
