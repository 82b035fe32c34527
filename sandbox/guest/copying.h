#pragma once

#include "protocol/messages.h"

// The two ends of a build's COPY. Each runs on a thread of its own, as the calls in files.h do.
namespace tercet::sandbox::agent {

void serve_blocking(int socket, const wire::PlaceFiles& request);
void serve_blocking(int socket, const wire::PackFiles& request);

}  // namespace tercet::sandbox::agent
