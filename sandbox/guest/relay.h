#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "guest/channel.h"
#include "guest/loop.h"

namespace tercet::sandbox::agent {

// Connects the channel to a TCP port: on 127.0.0.1, else on ::1, else on the guest's own address.
std::unique_ptr<Task> dial(Loop& loop, Channel& channel, std::uint16_t port, std::uint32_t own_address);

// Gives the channel, as a blocking socket, to a new thread. So a slow or hung file system stalls only its own call.
// What the work throws becomes its Failure.
std::unique_ptr<Task> run_on_thread(Loop& loop, Channel& channel, std::function<void(int socket)> work);

}  // namespace tercet::sandbox::agent
