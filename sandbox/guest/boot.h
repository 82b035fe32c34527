#pragma once

#include "common/fd.h"

namespace tercet::sandbox::agent {

// Goes from the initramfs to a running system, whose root is the image under a writable layer. The disk may have been
// used before, and may be full. Returns the serial port to the host, or the vsock socket that listens for it.
Fd boot();

// /run is in memory. This puts its folders on the disk too, so that the next boot has them.
void keep_run_folders();

// Boot makes /lib for the kernel's modules. If that is all there is in it, this removes it, until they are mounted
// again.
bool remove_bare_lib();
void mount_modules();

}  // namespace tercet::sandbox::agent
