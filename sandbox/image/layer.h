#pragma once

#include <filesystem>
#include <string>

#include "image/file_tree.h"
#include "image/spool.h"

namespace tercet::sandbox {

// Lays a tar file, compressed or not, upon the tree. Returns the SHA-256 of the uncompressed tar, in hexadecimal.
std::string apply_layer(const std::filesystem::path& layer, FileTree& tree, Spool& spool);

}  // namespace tercet::sandbox
