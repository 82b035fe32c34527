#pragma once

#include <filesystem>
#include <string>

#include "manager/workbench.h"

namespace tercet::sandbox {

struct CopyOrder {
  std::string source;       // a file, or a folder whose contents are meant
  std::string destination;  // if it ends in a slash or is a folder, a file goes into it
  wire::Caller caller;      // a relative destination is in this user's home
  std::string owner;        // empty: each entry's own
  std::string mode;         // in octal; empty: each entry's own
  std::uint64_t most_bytes = 0;
  bool renews_folders = false;  // those that are there, below the destination, take the copied ones' owner and mode
};

// The host reads the archive and the agent writes the files, so the image needs no tar.
void copy_into_guest(Workbench& guest, const std::filesystem::path& archive, const CopyOrder& order);
// The source may have wildcards.
void copy_between_guests(Workbench& guest, Workbench& donor, const CopyOrder& order);
// The source is the file's name, should it go into a folder.
void write_into_guest(Workbench& guest, const std::string& text, const CopyOrder& order);

// The SDK has matched the wildcards, and its archive holds what matched under the whole path.
std::string before_wildcards(const std::string& pattern);

}  // namespace tercet::sandbox
