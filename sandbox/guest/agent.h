#pragma once

#include "common/fd.h"

namespace tercet::sandbox::agent {

// Serves the host's calls on its port, through any number of attachments.
[[noreturn]] void serve_host(Fd port);

}  // namespace tercet::sandbox::agent
