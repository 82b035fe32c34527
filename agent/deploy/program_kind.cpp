#include "deploy/program_kind.h"

#include <elf.h>
#include <fnmatch.h>

#include <fstream>
#include <sstream>

#include "common/error.h"

namespace tercet::agent {
namespace {

constexpr const char* kInterpreters =
    "@(python*([0-9.])|pypy*|node|nodejs|deno|bun|java|dotnet|ruby*([0-9.])|perl*([0-9.])|php*([0-9.])|uv|uvx|"
    "docker|podman|ssh|env|sudo|nice|timeout|sh|bash|dash|zsh)";

std::string first_bytes(const std::filesystem::path& file) {
  std::ifstream in(file, std::ios::binary);
  if (!in) throw_errno("open " + file.string());
  std::string start(256, '\0');
  in.read(start.data(), std::ssize(start));
  return start;
}

std::string script_interpreter(const std::string& start) {
  std::istringstream words(start.substr(2, start.find_first_of(std::string_view("\n\0", 2)) - 2));
  for (std::string word; words >> word;) {
    std::string name = std::filesystem::path(word).filename();
    if (name != "env" && !word.starts_with('-') && word.find('=') == std::string::npos) return name;
  }
  return "env";
}

}  // namespace

ProgramKind inspect_program(const std::filesystem::path& program) {
  const std::string start = first_bytes(program);
  if (start.starts_with("#!")) return {.script = true, .interpreter = script_interpreter(start)};
  const auto machine = [](const std::string& header) { return header.substr(offsetof(Elf64_Ehdr, e_machine), 2); };
  if (!start.starts_with(ELFMAG) || machine(start) != machine(first_bytes("/proc/self/exe")))
    throw Error(Fault::invalid, program.string() + " is neither a script nor a program for this machine's processor");
  const std::string name = program.filename();
  return {.interpreter = fnmatch(kInterpreters, name.c_str(), FNM_EXTMATCH) == 0 ? name : ""};
}

}  // namespace tercet::agent
