#pragma once

#include "protocol/messages.h"

// The steps of a template's build that would otherwise need useradd and a shell in the image.
namespace tercet::sandbox::agent {

void serve_blocking(int socket, const wire::AddUser& request);
void serve_blocking(int socket, const wire::KeepRunFolders& request);
void serve_blocking(int socket, const wire::ShareFolder& request);

}  // namespace tercet::sandbox::agent
