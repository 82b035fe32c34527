#pragma once

#include <functional>
#include <thread>

#include "common/fd.h"

namespace tercet::sandbox {

// Keeps a GuestLink supplied with a connection to the agent, through the Unix socket behind Firecracker's vsock.
class VsockDialer {
 public:
  // `connect` reaches that socket, or throws. The dialer hangs up on the link once the VMM, a pidfd, has ended.
  VsockDialer(Fd to_link, int vmm, std::function<Fd()> connect);
  VsockDialer(const VsockDialer&) = delete;
  VsockDialer& operator=(const VsockDialer&) = delete;
  ~VsockDialer();

  // For a guest that has begun to run. A snapshot resets its connections, and the host's ends notice nothing.
  void dial();

 private:
  enum class Event : std::uint8_t { socket, deadline, asked, ended };

  void supply() noexcept;
  Event await(int socket, short events, Deadline deadline);
  Event call_agent(Fd& connection, Deadline deadline);

  Fd to_link_;
  int vmm_;
  std::function<Fd()> connect_;
  Fd asked_;
  std::thread thread_;
};

}  // namespace tercet::sandbox
