#pragma once

#include <initializer_list>
#include <string>
#include <utility>

#include "common/fd.h"

namespace tercet::sandbox {

// A mount that is attached nowhere. An option with an empty value is a flag.
Fd detached_mount(const char* type, std::initializer_list<std::pair<const char*, std::string>> options);

// Attaches one in the mount namespace of a process, given by its pidfd.
void attach_mount(const Fd& mount, int process, const std::string& path);

}  // namespace tercet::sandbox
