#include <sys/resource.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "api/api.h"
#include "api/credentials.h"
#include "api/listing.h"
#include "api/requests.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "common/http_server.h"
#include "common/signal_watcher.h"
#include "os/environment.h"
#include "tls/tls.h"

namespace tercet::sandbox {
namespace {

// A sandbox holds several descriptors, and the usual soft limit is 1,024.
void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string url_of(const Listener& listener, TlsServer* tls = nullptr) {
  const bool any_address = listener.host == "0.0.0.0" || listener.host == "[::]";
  const std::string host = any_address ? "127.0.0.1" : listener.host;
  return (tls != nullptr ? "https://" + tls->certified_host(host) : "http://" + host) + ':' +
         std::to_string(listener.port);
}

void print_variables(const std::string& url, const std::string& key, bool json) {
  if (json) {
    print_json({{"E2B_API_URL", url}, {"E2B_SANDBOX_URL", url}, {"E2B_API_KEY", key}});
    return;
  }
  const std::string word = url.find('[') == std::string::npos ? url : '\'' + url + '\'';
  print_line("export E2B_API_URL=" + word + "\nexport E2B_SANDBOX_URL=" + word + "\nexport E2B_API_KEY=" + key);
}

void describe_choices(const Manager& manager) {
  const ManagerStatus status = manager.status();
  std::string why = "it was asked for, or machines that still run have it";
  if (manager.options().network.mode == "auto")
    why = status.network == "user" ? "this process cannot set up network namespaces" : "one for each sandbox";
  std::cerr << "accelerator: " << status.accelerator << " (" << status.accelerator_reason << ")\n"
            << "network: " << status.network << " (" << why << ")\n";
}

std::unique_ptr<Fleet> join_fleet(ServeArguments& arguments, const Listener& listener, TlsServer* tls,
                                  const std::filesystem::path& key_file) {
  if (!arguments.fleet) return nullptr;
  FleetOptions& options = *arguments.fleet;
  const bool has_key = std::filesystem::exists(key_file);
  options.listening_host = listener.host;
  options.listening_port = listener.port;
  if (tls != nullptr) options.fingerprint = [tls] { return tls->fingerprint(); };
  options.api_key_if_first = has_key ? load_api_key(key_file) : make_api_key();
  auto fleet = std::make_unique<Fleet>(options, arguments.manager);

  const bool differs = fleet->api_key() != options.api_key_if_first;
  if (has_key && differs)
    std::cerr << "the fleet has its own API key, which replaces that in " << key_file.string() << '\n';
  if (!has_key || differs) replace_file(key_file, fleet->api_key() + '\n');
  int& cache_mib = arguments.manager.cache_mib;
  if (cache_mib == 0) cache_mib = static_cast<int>(std::filesystem::space(arguments.manager.state).capacity / 2 / kMiB);
  std::cerr << "fleet: member " << fleet->id() << ", with a cache of " << cache_mib << " MiB\n";
  return fleet;
}

// Each run at the same time has a state folder to itself. Later runs find its templates there.
std::unique_ptr<Manager> open_private_manager(ManagerOptions options) {
  for (int slot = 0;; ++slot) {
    options.state = options.cache / "run" / std::to_string(slot);
    try {
      return std::make_unique<Manager>(options);
    } catch (const Error& error) {
      if (error.fault() != Fault::conflict || slot == 1023) throw;
    }
  }
}

}  // namespace

void serve_command(ServeArguments arguments, bool json) {
  const SignalWatcher signals;
  raise_descriptor_limit();
  // What can be refused at once is, before the slow start.
  Listener listener = listen_on(arguments.listen);
  const auto tls = arguments.tls_certificates
                       ? std::make_unique<TlsServer>(*arguments.tls_certificates, arguments.tls_key)
                       : nullptr;
  const std::filesystem::path key_file = arguments.manager.state / "api-key";
  if (std::filesystem::exists(key_file)) load_api_key(key_file);

  arguments.manager.state = std::filesystem::absolute(arguments.manager.state);
  arguments.manager.cache = cache_folder();
  arguments.manager.progress = signals.interruptible_progress();
  const std::unique_ptr<Fleet> fleet = join_fleet(arguments, listener, tls.get(), key_file);
  Manager manager(arguments.manager);
  Fleet::Service service = fleet ? fleet->serve(manager) : nullptr;
  arguments.api.key = load_api_key(key_file);
  if (arguments.api.domain.empty()) arguments.api.domain = "localhost:" + std::to_string(listener.port);
  Api api(manager, arguments.api, fleet.get());
  auto server = std::make_unique<HttpServer>(
      std::move(listener.socket), [&api](HttpExchange& exchange) { api.handle(exchange); }, HttpLimits{},
      tls ? tls->encryption() : nullptr);

  describe_choices(manager);
  print_variables(url_of(listener, tls.get()), arguments.api.key, json);
  signals.await_stop();
  std::cerr << "stopping: running sandboxes are paused, and " << (fleet ? "another member or " : "")
            << "the next start resumes them\n";
  server->stop_accepting();
  api.finish_control_requests();
  server.reset();
  service.reset();
  if (!manager.stop())
    throw Error(Fault::unavailable,
                fleet ? "some sandboxes could not be saved. The next start adopts them, unless this member's lease "
                        "ends first: then the others take them from their last snapshots"
                      : "some sandboxes could not be saved. They run on, and the next start adopts them");
}

int run_command(RunArguments arguments, const RemoteCommand& command, bool json) {
  SignalWatcher signals;
  arguments.manager.cache = cache_folder();
  arguments.manager.spare_machines = 0;
  arguments.manager.local_images = true;
  arguments.manager.ephemeral = true;
  arguments.manager.progress = signals.interruptible_progress();
  try {
    const std::unique_ptr<Manager> manager = open_private_manager(arguments.manager);
    if (arguments.pull && find_snapshot(*manager, arguments.image)) manager->remove_snapshot(arguments.image);
    const SandboxInfo sandbox = manager->create({.template_name = arguments.image}, std::chrono::seconds(kMaxSeconds));

    Listener listener = listen_on("127.0.0.1:0");
    const Endpoint endpoint{url_of(listener), url_of(listener), make_api_key()};
    Api api(*manager, {.key = endpoint.key});
    const HttpServer server(std::move(listener.socket), [&api](HttpExchange& exchange) { api.handle(exchange); });
    return run_attached({endpoint, sandbox.id, sandbox.access_token, command.user}, command, signals, json);
  } catch (const std::exception&) {
    if (signals.stop_signal() == 0) throw;
    return 128 + signals.stop_signal();
  }
}

}  // namespace tercet::sandbox
