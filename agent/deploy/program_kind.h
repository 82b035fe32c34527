#pragma once

#include <filesystem>
#include <string>

namespace tercet::agent {

struct ProgramKind {
  bool script = false;
  // What runs a script, or the program's own name if it is an interpreter or launcher, which is nothing without its
  // installation. Empty for a program that needs only its libraries.
  std::string interpreter;
};

// Fault::invalid unless it is a script or an ELF program for this machine.
ProgramKind inspect_program(const std::filesystem::path& program);

}  // namespace tercet::agent
