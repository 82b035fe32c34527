// `serve`: the receiving end of outboxes, and the configuration's agent over A2A.
#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "cli/printing.h"
#include "common/encoding.h"
#include "common/http_server.h"
#include "common/signal_watcher.h"
#include "link/receiver.h"
#include "loop/runtime.h"
#include "memory/decoding.h"
#include "tools/a2a_server.h"
#include "tools/a2a_wire.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kShortestKey = 16;
constexpr std::size_t kMaxServedConnections = 1024;

struct ServeOptions {
  StateOptions place;
  std::filesystem::path config_file;
  std::string listen = "127.0.0.1:7700";
  std::string public_url;
  std::string api_key_env;
  std::string outbox_key_env;
  int concurrency = 4;
  bool json = false;
};

std::string strong_key(std::string_view text, const std::string& where) {
  const std::string_view key = trim_space(text);
  if (key.size() < kShortestKey || std::ranges::any_of(key, [](char letter) { return letter <= ' ' || letter > '~'; }))
    throw Error(Fault::invalid, where + " must hold one key, of at least 16 ASCII characters with no space among them");
  return std::string(key);
}

std::string key_in_variable(const std::string& name) { return strong_key(secret_from(name, "this server"), name); }

std::string key_in_file(const std::filesystem::path& file) {
  if (!exists(file)) replace_file(file, to_hex(random_bytes(20)) + '\n');
  return strong_key(decode_text(read_file(file)).value_or(DecodedText{}).text, file.string());
}

// What a configuration has to serve: with a model an agent, and without one only its store and outbox.
class Site {
 public:
  Site(const Config& config, int concurrency) {
    const auto show_link = [](const LinkReport& link) { print_remark(link_remark(link)); };
    if (config.models.empty() || config.models.front().url.empty()) {
      links_.emplace(config.link, own_store_.emplace(config.state), show_link);
      if (config.outbox) sender_.emplace(*config.outbox, network_policy(config), *links_, store());
      return;
    }
    Runtime& runtime = runtime_.emplace(config, Extensions{.on_link_change = show_link});
    const auto run = [&runtime](const std::string& task, const RunOptions& options) {
      try {
        RunReport report = runtime.run(task, options);
        print_remark(report.run + ": " + std::string(to_string(report.status)) + ' ' + report.reason);
        return report;
      } catch (const std::exception& failure) {
        print_remark(options.id + ": " + failure.what());
        throw;
      }
    };
    tasks_.emplace(ServedAgent{config.agents.front().name, config.agents.front().description, run,
                               [&runtime](const std::string& id) { return runtime.report(id); }},
                   runtime.store(), concurrency);
  }

  Store& store() { return runtime_ ? runtime_->store() : own_store_.value(); }  // NOLINT(*-unchecked-optional-access)
  bool has_agent() const { return tasks_.has_value(); }
  A2aTasks& tasks() {
    if (!tasks_) throw HttpError(404, "this server has no agent: its configuration names no model");
    return *tasks_;
  }

 private:
  std::optional<Store> own_store_;
  std::optional<Links> links_;
  std::optional<OutboxSender> sender_;
  std::optional<Runtime> runtime_;
  std::optional<A2aTasks> tasks_;
};

struct SiteRoutes {
  Site& site;
  std::string key;
  std::string outbox_key;
  std::string public_url;

  bool admits(const HttpRequest& request) const {
    const std::string offered = request.headers.get("Authorization");
    if (!equal_in_any_case(offered.substr(0, 7), "Bearer ")) return false;
    const std::string_view token = trim_space(std::string_view(offered).substr(7));
    return same_secret(token, key) || (request.path == "/outbox" && same_secret(token, outbox_key));
  }

  void operator()(HttpExchange& exchange) const {
    const HttpRequest& request = exchange.request();
    const auto is = [&](const char* method, const char* path) {
      return request.method == method && request.path == path;
    };
    if (is("GET", "/health"))
      exchange.respond_json(200, R"({"status":"ok"})");
    else if (is("GET", kAgentCardPath))
      exchange.respond_json(200, agent_card(site.tasks().agent(), own_url(request) + "/a2a"));
    else if (!admits(request))
      exchange.respond_json(401, error_json({401, "send the server's key as Authorization: Bearer KEY"}),
                            {{"WWW-Authenticate", "Bearer"}});
    else if (is("POST", "/outbox"))
      receive_delivery(site.store(), exchange);
    else if (is("GET", "/inbox"))
      list_inbox(site.store(), exchange);
    else if (is("POST", "/a2a"))
      serve_a2a_call(site.tasks(), exchange);
    else
      throw HttpError(404, "there is no route " + request.method + ' ' + request.path);
  }

  std::string own_url(const HttpRequest& request) const {
    const std::string url = public_url.empty() ? "http://" + request.headers.get("Host") : public_url;
    return url.substr(0, url.find_last_not_of('/') + 1);
  }
};

void serve_site(ServeOptions& options) {
  if (!options.config_file.empty()) options.place.config_file = options.config_file;
  const Config config = options.place.config();
  const std::filesystem::path key_file = config.state / "api-key";
  make_folder(config.state);
  const std::string key = options.api_key_env.empty() ? key_in_file(key_file) : key_in_variable(options.api_key_env);
  const std::string outbox_key = options.outbox_key_env.empty() ? "" : key_in_variable(options.outbox_key_env);
  const std::string public_url = options.public_url.empty() ? "" : Url(options.public_url).text;
  Listener listener = listen_on(options.listen);
  const std::string url = "http://" + listener.host + ':' + std::to_string(listener.port);

  const SignalWatcher signals;
  Site site(config, options.concurrency);
  const HttpServer server(std::move(listener.socket), SiteRoutes{site, key, outbox_key, public_url},
                          {.connections = kMaxServedConnections, .body_stall = std::chrono::minutes(1)});
  if (options.json) print_output(dump_json({{"url", url}, {"a2a", site.has_agent()}}));
  print_remark(std::string("Serving ") + (site.has_agent() ? "an agent over A2A and " : "") + "an inbox at " + url +
               ". Its key is in " + (options.api_key_env.empty() ? key_file.string() : '$' + options.api_key_env));
  if (!is_loopback(lower_case(listener.host)) && !public_url.starts_with("https:"))
    print_remark("This is plain HTTP. Unless the network is trusted, put a TLS proxy in front and give --public-url.");
  signals.await_stop();
}

}  // namespace

void add_serve_command(CLI::App& program) {
  const auto options = std::make_shared<ServeOptions>();
  CLI::App& serve = *program.add_subcommand("serve", "Receive other agents' outboxes, and offer an agent over A2A");
  options->place.add_to(serve);
  serve.add_option("CONFIG", options->config_file, "The agent to offer")->excludes("--config")->type_name("");
  serve.add_option("--listen", options->listen, "Port 0 picks a free one")
      ->capture_default_str()
      ->type_name("HOST:PORT");
  serve.add_option("--public-url", options->public_url, "The address for the agent's card, behind a proxy")
      ->type_name("URL");
  serve.add_option("--api-key-env", options->api_key_env, "The variable that holds the key, instead of DIR/api-key")
      ->type_name("NAME");
  serve.add_option("--outbox-key-env", options->outbox_key_env, "One that holds a second key, which can only deliver")
      ->type_name("NAME");
  serve.add_option("--concurrency", options->concurrency, "Tasks that run at once (4)")->check(CLI::Range(1, 256));
  serve.add_flag("--json", options->json, "Print the address as JSON, once it is ready");
  serve.callback([options] { serve_site(*options); });
}

}  // namespace tercet::agent
