#pragma once

#include <sys/types.h>

#include "common/fd.h"
#include "protocol/messages.h"

namespace tercet::sandbox::agent {

// Login shells set PATH anew. A script in /etc/profile.d puts it back from this variable.
inline constexpr const char* kSavedPathVariable = "TERCET_PATH";

// The agent's ends are non-blocking. On a terminal, `input` and `out` are its master side and there is no `error`.
struct Launched {
  pid_t pid = -1;
  Fd input;
  Fd out;
  Fd error;
};

// Starts a process in a session of its own, or throws the reason why it could not.
Launched launch(const wire::StartProcess& start);

void resize_terminal(int master, wire::TerminalSize size);

}  // namespace tercet::sandbox::agent
