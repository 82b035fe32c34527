#pragma once

#include <vector>

#include "api/envd/guest_exchange.h"

// The route /files. Its user comes from the query alone, which is what a signed URL covers.
namespace tercet::sandbox::envd {

void download_file(GuestExchange& exchange);

// Returns what was written, for the caller to answer with.
std::vector<wire::Entry> upload_files(GuestExchange& exchange);

}  // namespace tercet::sandbox::envd
