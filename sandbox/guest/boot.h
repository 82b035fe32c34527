#pragma once

#include "common/fd.h"

namespace tercet::sandbox::agent {

// Goes from the initramfs to a running system, whose root is the image under a writable layer. The disk may have been
// used before, and may be full. Returns the port to the host.
Fd boot();

}  // namespace tercet::sandbox::agent
