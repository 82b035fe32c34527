#include "vm/firecracker/firecracker_api.h"

#include <curl/curl.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "common/json.h"
#include "guest/vsock_port.h"
#include "net/rulesets.h"
#include "os/unix_socket.h"
#include "remote/http_client.h"
#include "vm/hypervisor.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::seconds kFirecrackerLimit{60};
constexpr int kLeastSavedMibPerSecond = 20;
constexpr curl_off_t kMostApiAnswerBytes = 65536;
constexpr int kGuestContextId = 3;

std::string in_jail(const char* name) { return std::string("/") + name; }

std::string firecracker_kernel_line(bool trial) {
  // Firecracker ends when the guest resets its keyboard controller, which has nothing else worth probing.
  return std::string("console=ttyS0 panic=-1 reboot=k pci=off no_timer_check i8042.noaux i8042.nomux i8042.dumbkbd ") +
         kFrugalKernelOptions + (trial ? " " : " quiet ") + kVsockVariable + "=1";
}

Json without_cpu_feature(const char* leaf, int ecx_bit) {
  std::string bits(32, 'x');
  bits[31 - ecx_bit] = '0';
  const Json modifier{{"register", "ecx"}, {"bitmap", "0b" + bits}};
  return {{"leaf", leaf}, {"subleaf", "0x0"}, {"flags", 0}, {"modifiers", Json::array({modifier})}};
}

}  // namespace

FirecrackerRelease release_of(const std::string& version) {
  FirecrackerRelease release;
  char dot = 0;
  return std::istringstream(version) >> release.first >> dot >> release.second ? release : FirecrackerRelease();
}

std::string FirecrackerApi::request(const char* method, const std::string& path, const std::string& body,
                                    std::chrono::seconds extra_time) const {
  Fd pin;
  const std::filesystem::path socket = jail_.socket_path("api", pin);
  const auto adjust = [&](void* curl) {
    curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, socket.c_str());
    curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, kMostApiAnswerBytes);
  };
  Answer answer = HttpClient().perform({.method = method,
                                        .url = "http://localhost" + path,
                                        .headers = {{"Content-Type", "application/json"}},
                                        .body = body,
                                        .abandoned = stalled_,
                                        .limit = kFirecrackerLimit + extra_time,
                                        .adjust = adjust});
  const std::string asked = method + (' ' + path);
  if (!answer.failure.empty())
    throw Error(Fault::unavailable, "Firecracker did not answer " + asked + ": " + answer.failure);
  if (answer.status >= 300)
    throw Error(Fault::unavailable, "Firecracker refused " + asked + ": " + answer.body.substr(0, 1000));
  return std::move(answer.body);
}

bool FirecrackerApi::listens() const try {
  Fd pin;
  return static_cast<bool>(connect_to(jail_.socket_path("api", pin)));
} catch (const Error&) {
  return false;
}

// Saved device state depends on every device here: a change needs a new kFirecrackerBoard.
void FirecrackerApi::boot(const Shape& shape, bool with_disk) const {
  const auto put = [&](const char* path, const Json& body) { request("PUT", path, body.dump()); };
  put("/machine-config", {{"vcpu_count", shape.cpus}, {"mem_size_mib", shape.memory_mib}, {"track_dirty_pages", true}});
  // VMX and SVM: nested virtualisation would expose much more of the host's kernel, and no snapshot holds its state.
  put("/cpu-config", {{"cpuid_modifiers", {without_cpu_feature("0x1", 5), without_cpu_feature("0x80000001", 2)}}});
  put("/boot-source", {{"kernel_image_path", in_jail(jailed::kKernel)},
                       {"initrd_path", in_jail(jailed::kInitramfs)},
                       {"boot_args", firecracker_kernel_line(!with_disk)}});
  if (with_disk)
    put("/drives/disk", {{"drive_id", "disk"},
                         {"path_on_host", in_jail(jailed::kDisk)},
                         {"is_root_device", false},
                         {"is_read_only", false}});
  put("/network-interfaces/eth0",
      {{"iface_id", "eth0"}, {"host_dev_name", kTapName}, {"guest_mac", "52:54:00:12:34:56"}});
  put("/vsock", {{"guest_cid", kGuestContextId}, {"uds_path", in_jail(jailed::kVsock)}});
  if (release_ >= FirecrackerRelease(1, 14))  // only to report free pages
    put("/balloon", {{"amount_mib", 0}, {"deflate_on_oom", false}, {"free_page_reporting", true}});
  put("/actions", {{"action_type", "InstanceStart"}});
}

void FirecrackerApi::load_snapshot() const {
  const Json body{{"snapshot_path", in_jail(jailed::kDevices)},
                  {"mem_backend", {{"backend_type", "File"}, {"backend_path", in_jail(jailed::kMemory)}}},
                  {release_ < FirecrackerRelease(1, 13) ? "enable_diff_snapshots" : "track_dirty_pages", true},
                  {"resume_vm", true}};
  request("PUT", "/snapshot/load", body.dump());
}

void FirecrackerApi::create_snapshot(const Shape& shape, bool whole) const {
  const Json body{{"snapshot_type", whole ? "Full" : "Diff"},
                  {"snapshot_path", in_jail(jailed::kDevices)},
                  {"mem_file_path", in_jail(jailed::kChanges)}};
  request("PUT", "/snapshot/create", body.dump(), std::chrono::seconds(shape.memory_mib / kLeastSavedMibPerSecond));
}

void FirecrackerApi::set_paused(bool paused) const {
  request("PATCH", "/vm", Json{{"state", paused ? "Paused" : "Resumed"}}.dump());
}

bool FirecrackerApi::paused() const {
  const Json instance = parse_json(request("GET", "/", ""));
  return instance.contains("state") && instance["state"] == "Paused";
}

}  // namespace tercet::sandbox
