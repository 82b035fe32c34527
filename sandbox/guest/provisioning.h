#pragma once

#include "protocol/messages.h"

// The steps of a template's build that would otherwise need tar, useradd and a shell in the image.
namespace tercet::sandbox::agent {

void serve_blocking(int socket, const wire::PlaceFiles& request);
void serve_blocking(int socket, const wire::AddUser& request);

}  // namespace tercet::sandbox::agent
