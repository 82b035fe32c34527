#pragma once

#include <sys/socket.h>

#include <filesystem>
#include <utility>

#include "common/fd.h"

namespace tercet::sandbox {

// Unlike a plain address, these paths may have any length. Only the owner can connect.
Fd listen_at(const std::filesystem::path& path, int type = SOCK_STREAM);
Fd connect_to(const std::filesystem::path& path, int type = SOCK_STREAM);

std::pair<Fd, Fd> packet_sockets();  // connected to each other

}  // namespace tercet::sandbox
