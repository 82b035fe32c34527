#pragma once

#include <string>

namespace tercet::sandbox {

// Sends `opening` to the server, and then copies bytes both ways between two non-blocking TCP sockets until each side
// has ended. False if one broke, or if `stop` became readable.
bool relay_sockets(int client, int server, std::string opening, int stop);

// The peer gets a reset, what was not sent is dropped, and a thread that waits for the socket wakes.
void reset_connection(int socket);

}  // namespace tercet::sandbox
