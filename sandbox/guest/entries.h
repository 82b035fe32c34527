#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "guest/accounts.h"
#include "protocol/messages.h"

namespace tercet::sandbox::agent {

bool is_folder(const std::string& path);  // through links
// Throws unless it is one, through links.
void require_folder(const std::string& path);
// Those that are missing, owned by the user.
void make_folders(const std::string& path, const User& owner);

// A failure names the path.
void write_to_file(int file, std::string_view bytes, const std::string& path);

std::string join_path(const std::string& folder, std::string_view name);

struct FolderItem {
  std::string name;
  bool is_folder;  // and not a link to one
};
// Sorted by name. Empty if it cannot be read.
std::vector<FolderItem> read_folder(const std::string& path);

// Nothing, with errno set, if it is not there.
std::optional<wire::Entry> describe(const std::string& path, const Accounts& accounts);

// Metadata is kept in extended attributes, under the names that E2B uses.
void replace_metadata(int file, const std::string& path, const wire::Pairs& metadata);

}  // namespace tercet::sandbox::agent
