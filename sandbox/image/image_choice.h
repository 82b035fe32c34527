#pragma once

#include <string>
#include <vector>

#include "image/documents.h"

namespace tercet::sandbox {

// The one entry with this tag, if one is given, that runs on linux/amd64. The error lists what there is.
IndexEntry choose_image(std::vector<IndexEntry> entries, const std::string& tag);

}  // namespace tercet::sandbox
