#include "guest/agent.h"

#include <map>
#include <memory>

#include "guest/channel.h"
#include "guest/copying.h"
#include "guest/drives.h"
#include "guest/files.h"
#include "guest/host_port.h"
#include "guest/identity.h"
#include "guest/loop.h"
#include "guest/process_table.h"
#include "guest/provisioning.h"
#include "guest/refusal.h"
#include "guest/relay.h"
#include "guest/usage.h"
#include "guest/watcher.h"
#include "protocol/session.h"

namespace tercet::sandbox::agent {
namespace {

class Agent : public wire::GuestSession::Listener {
 public:
  explicit Agent(Fd port) : port_(loop_, std::move(port)), processes_(loop_), watchers_(loop_) {}

  void turn() {
    loop_.wait();
    receive();
    processes_.advance();
    watchers_.advance();
    for (auto call = calls_.begin(); call != calls_.end();)
      call = advance(call->second) ? std::next(call) : calls_.erase(call);
    while (const std::size_t count = port_.write(session_.outgoing())) session_.sent(count);
  }

  void on_identity(const wire::Identity& identity) override { identity_.apply(identity); }
  void on_clock(std::int64_t time_ns) override { set_clock(time_ns); }
  void on_streams_lost() override { calls_.clear(); }
  void on_stream(wire::StreamId id) override { calls_.try_emplace(id, loop_, session_.streams(), id); }

 private:
  struct Call {
    Call(Loop& loop, wire::Multiplexer& streams, wire::StreamId id) : channel(loop, streams, id) {}
    Channel channel;
    std::unique_ptr<Task> task;
  };
  using Work = std::unique_ptr<Task>;

  // A serial port gives a page at a time.
  void receive() {
    port_.accept_connections();
    for (int pages = 0; pages < 32; ++pages) {
      const std::string_view bytes = port_.read();
      if (bytes.empty()) return;
      session_.receive(bytes, *this);
    }
  }

  bool advance(Call& call) {
    Channel& channel = call.channel;
    try {
      if (!call.task && !channel.closing()) {
        if (auto request = channel.take_request()) {
          call.task = std::visit([&](auto& asked) { return serve(channel, asked); }, *request);
          if (!call.task && !channel.closing()) channel.finish(wire::Done{});
        }
      }
      if (call.task && !channel.closing()) call.task->advance();
    } catch (const std::exception& error) {
      call.task.reset();
      channel.finish(to_failure(error));
    }
    return channel.advance();
  }

  // Each returns the work that remains. With none, the call is done.
  Work serve(Channel& channel, wire::StartProcess& request) { return processes_.start(channel, std::move(request)); }
  Work serve(Channel& channel, wire::ConnectProcess& request) { return processes_.connect(channel, request.process); }
  Work serve(Channel& channel, wire::FeedProcess& request) { return processes_.feed(channel, request); }
  Work serve(Channel& channel, wire::ListProcesses& /*request*/) {
    processes_.list(channel);
    return nullptr;
  }
  Work serve(Channel& /*channel*/, wire::SignalProcess& request) {
    processes_.running(request.process)->signal(request.signal);
    return nullptr;
  }
  Work serve(Channel& /*channel*/, wire::ResizeTerminal& request) {
    processes_.running(request.process)->resize(request.size);
    return nullptr;
  }
  Work serve(Channel& /*channel*/, wire::CloseInput& request) {
    processes_.running(request.process)->close_input();
    return nullptr;
  }
  Work serve(Channel& channel, wire::WatchFolder& request) { return watchers_.watch(channel, request); }
  Work serve(Channel& channel, wire::PollWatcher& request) {
    watchers_.poll(channel, request.name);
    return nullptr;
  }
  Work serve(Channel& /*channel*/, wire::RemoveWatcher& request) {
    watchers_.remove(request.name);
    return nullptr;
  }
  static Work serve(Channel& channel, wire::ReportUsage& /*request*/) {
    channel.finish(measure_usage());
    return nullptr;
  }
  Work serve(Channel& channel, wire::Dial& request) { return dial(loop_, channel, request.port, identity_.address()); }
  template <class Blocking>
  Work serve(Channel& channel, Blocking& request) {
    return run_on_thread(loop_, channel, [request](int socket) { serve_blocking(socket, request); });
  }

  Loop loop_;
  IdentityKeeper identity_;
  HostPort port_;
  wire::GuestSession session_;
  ProcessTable processes_;
  WatcherTable watchers_;
  std::map<wire::StreamId, Call> calls_;
};

}  // namespace

void serve_host(Fd port) {
  Agent agent(std::move(port));
  for (;;) agent.turn();
}

}  // namespace tercet::sandbox::agent
