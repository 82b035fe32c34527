#pragma once

#include "protocol/messages.h"

// Calls that may block, each on a thread of its own with its stream as a socket. They act as root, as E2B's do: the
// caller's user decides where a relative path is, and owns what is made.
namespace tercet::sandbox::agent {

void send_reply(int socket, const wire::Reply& reply);

void serve_blocking(int socket, const wire::ReadFile& request);
void serve_blocking(int socket, const wire::WriteFile& request);
void serve_blocking(int socket, const wire::StatPath& request);
void serve_blocking(int socket, const wire::ListFolder& request);
void serve_blocking(int socket, const wire::MakeFolder& request);
void serve_blocking(int socket, const wire::MovePath& request);
void serve_blocking(int socket, const wire::RemovePath& request);
void serve_blocking(int socket, const wire::SyncDisk& request);

}  // namespace tercet::sandbox::agent
