#include "api/page/page.h"

#include <algorithm>

#include "api/page/files.h"

namespace tercet::sandbox {
namespace {

constexpr std::string_view kPageFolder = "/tercet/page/";

// With Trusted Types and no policy, the browser refuses every way of turning a string into markup.
constexpr const char* kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const char* page_file_type(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

}  // namespace

bool serve_page(HttpExchange& exchange) {
  const HttpRequest& request = exchange.request();
  if (request.method != "GET" && request.method != "HEAD") return false;
  if (request.path != "/" && !request.path.starts_with(kPageFolder)) return false;
  const std::string name = request.path == "/" ? "index.html" : request.path.substr(kPageFolder.size());
  const std::span<const PageFile> files = page_files();
  const auto file = std::ranges::find(files, name, &PageFile::name);
  if (file == files.end()) return false;
  // Guests serve pages from sibling host names, which must get no hold on this window or its process.
  exchange.respond(200,
                   {{"Content-Type", page_file_type(name)},
                    {"Content-Security-Policy", kPagePolicy},
                    {"Cross-Origin-Opener-Policy", "same-origin"},
                    {"Cross-Origin-Resource-Policy", "same-origin"},
                    {"Origin-Agent-Cluster", "?1"},
                    {"Referrer-Policy", "no-referrer"},
                    {"X-Content-Type-Options", "nosniff"},
                    {"Cache-Control", "no-cache"}},
                   file->text);
  return true;
}

}  // namespace tercet::sandbox
