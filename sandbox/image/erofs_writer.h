#pragma once

#include <map>
#include <string>
#include <string_view>

#include "image/file_tree.h"
#include "image/spool.h"

namespace tercet::sandbox {

// Writes the tree into an empty file as uncompressed EROFS with 4 KiB blocks. The bytes depend on the tree alone.
// mkfs.erofs reads a real folder, whose owners, devices and capabilities only root could set.
void write_erofs(const FileNode& root, const Spool& spool, int disk);

bool is_linux_xattr(std::string_view name);
void require_xattrs_fit(const std::map<std::string, std::string>& xattrs);

}  // namespace tercet::sandbox
