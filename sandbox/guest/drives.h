#pragma once

#include "protocol/messages.h"

// Data disks. Each is one or two more partitions of the guest's one disk, which also keeps the list of them.
namespace tercet::sandbox::agent {

void serve_blocking(int socket, const wire::AttachDrives& request);
void mount_listed_drives();  // at a boot

}  // namespace tercet::sandbox::agent
