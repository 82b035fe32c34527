#include "memory/configured_memory.h"

#include <nlohmann/json.hpp>

#include "common/json.h"
#include "link/http_client.h"

namespace tercet::agent {
namespace {

constexpr std::string_view kSettingsKey = "embedder";
constexpr const char* kEmbedderRole = "the embedder";

std::unique_ptr<Embedder> make_embedder(const EmbedderConfig& config, const BoundaryConfig& boundary) {
  if (config.url.empty()) return local_embedder(config.path, config.runtime);
  const NetworkPolicy network{Boundary(boundary.allow), boundary.ca_file};
  const HttpCall route{.method = "POST", .url = config.url + "/embeddings", .repeatable = true};
  network.boundary.require(kEmbedderRole, route.url);
  const auto http = std::make_shared<HttpClient>(network, kEmbedderRole);
  return served_embedder(config.name, [http, route,
                                       key = bearer_from(config.api_key_env, kEmbedderRole)](const std::string& body) {
    HttpCall call = route;
    call.headers = key;
    call.headers.add("Content-Type", "application/json");
    call.body = body;
    HttpReply reply = http->send(call);
    if (reply.ok()) return std::move(reply.body);
    const bool may_pass = reply.status == 408 || reply.status == 429 || (reply.status >= 500 && reply.status != 501);
    throw Error(may_pass ? Fault::unavailable : Fault::invalid, "the embedder at " + Url(route.url).origin() +
                                                                    " answered " + std::to_string(reply.status) + ": " +
                                                                    reply.body.substr(0, 300));
  });
}

}  // namespace

std::unique_ptr<LongTermMemory> open_memory(Store& store, const EmbedderConfig& embedder,
                                            const BoundaryConfig& boundary, LongTermMemory::Notice notice) {
  const std::string settings = dump_json({{"path", embedder.path.string()},
                                          {"runtime", embedder.runtime.string()},
                                          {"url", embedder.url},
                                          {"name", embedder.name},
                                          {"api_key_env", embedder.api_key_env},
                                          {"allow", boundary.allow},
                                          {"ca_file", boundary.ca_file.string()}});
  return std::make_unique<LongTermMemory>(store, make_embedder(embedder, boundary), std::move(notice),
                                          [&store, settings] {
                                            if (store.get(kSettingsKey) != settings)
                                              store.put(kSettingsKey, settings, Sync::later);
                                          });
}

std::optional<EmbedderSettings> kept_embedder_settings(const Store& store) {
  const std::optional<std::string> kept = store.get(kSettingsKey);
  if (!kept) return std::nullopt;
  const Json settings = parse_json(*kept);
  const auto text = [&](const char* key) { return settings.value(key, ""); };
  return EmbedderSettings{{.path = text("path"),
                           .runtime = text("runtime"),
                           .url = text("url"),
                           .name = text("name"),
                           .api_key_env = text("api_key_env")},
                          {.allow = settings.value("allow", std::vector<std::string>{}), .ca_file = text("ca_file")}};
}

}  // namespace tercet::agent
