#pragma once

#include "common/http.h"

namespace tercet::sandbox {

// Answers a request for one of the web page's files, or returns false. They hold no data, and so need no key.
bool serve_page(HttpExchange& exchange);

}  // namespace tercet::sandbox
