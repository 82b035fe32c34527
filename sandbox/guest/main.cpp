#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <termios.h>
#include <unistd.h>

#include <csignal>
#include <exception>
#include <string>

#include "guest/agent.h"
#include "guest/boot.h"
#include "guest/modules.h"
#include "guest/refusal.h"

namespace tercet::sandbox::agent {
namespace {

// The kernel already spares init from the OOM killer and from fatal signals.
void prepare_to_serve() {
  // Ahead of every user process, so that a restored guest is reseeded at once. Children and threads go back to normal.
  const sched_param ordinary{};
  checked(sched_setscheduler(0, SCHED_OTHER | SCHED_RESET_ON_FORK, &ordinary), "keep the agent's priority to itself");
  checked(setpriority(PRIO_PROCESS, 0, -20), "raise the agent's priority");

  // A heap or stack of several MiB for each thread would be given whole huge pages.
  mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): there is no other thread yet
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, std::size_t{256} << 10);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);

  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace
}  // namespace tercet::sandbox::agent

int main(int count, char** arguments) {
  namespace agent = tercet::sandbox::agent;
  try {
    if (getpid() != 1) {
      // The kernel runs its module loader as `PROGRAM -q -- NAME`.
      if (count == 4) return agent::load_module_on_demand(arguments[3]) ? 0 : 1;
      agent::report_on_console("this program is the init process of a sandbox");
      return 2;
    }
    tercet::Fd port = agent::boot();
    agent::prepare_to_serve();
    agent::serve_host(std::move(port));
  } catch (const std::exception& error) {
    agent::report_on_console(std::string("the guest cannot run: ") + error.what());
    tcdrain(STDERR_FILENO);
  }
  return 1;  // When init exits, the kernel panics.
}
