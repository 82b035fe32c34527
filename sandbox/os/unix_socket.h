#pragma once

#include <sys/socket.h>

#include <filesystem>

#include "common/fd.h"

namespace tercet::sandbox {

// Unlike a plain address, these paths may have any length. Only the owner can connect.
Fd listen_at(const std::filesystem::path& path, int type = SOCK_STREAM);
Fd connect_to(const std::filesystem::path& path, int type = SOCK_STREAM);

}  // namespace tercet::sandbox
