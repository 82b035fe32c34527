#include "tests/net_world.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

#include <linux/if_tun.h>

#include <array>
#include <fstream>

#include "common/error.h"
#include "common/tool.h"
#include "net/resolver.h"
#include "net/slot_namespace.h"

namespace tercet::sandbox {
namespace {

// Only what is dropped without an answer waits this long.
constexpr std::chrono::milliseconds kPatience{1000};

Deadline soon() { return Clock::now() + kPatience; }

struct Endpoint {
  sockaddr_in address;

  Endpoint(const std::string& text, int port)
      : address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(text.c_str())}} {}
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address); }
};

Endpoint destination(const WorldHost& from, const std::string& address, int port) {
  if (from.like_libslirp && address == kGatewayAddress) return {"127.0.0.1", port};
  if (from.like_libslirp && address == kResolverAddress && port == 53) return {host_resolver(), port};
  return {address, port};
}

Fd new_namespace() {
  Fd made;
  in_network_namespace(-1, [&] { made = current_network_namespace(); });
  return made;
}

std::string path_of(int fd) { return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(fd); }

void copy_frames(int a, int b, int stop) {
  std::string frame(70000, '\0');
  for (;;) {
    std::array<pollfd, 3> waits{{{a, POLLIN, 0}, {b, POLLIN, 0}, {stop, POLLIN, 0}}};
    poll(waits.data(), waits.size(), -1);
    if (waits[2].revents != 0) return;
    for (const auto& [from, to] : {std::pair(a, b), std::pair(b, a)})
      if (const ssize_t size = read(from, frame.data(), frame.size()); size > 0)
        std::ignore = write(to, frame.data(), size);
  }
}

}  // namespace

bool arrives(const Fd& socket) { return wait_for(socket.get(), POLLIN, soon()); }

bool eventually(const std::function<bool()>& condition) {
  const Deadline deadline = Clock::now() + std::chrono::seconds(20);
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

Fd WorldHost::socket(int type, int protocol) const {
  Fd made;
  in_network_namespace(network_namespace, [&] {
    made = Fd(checked(::socket(AF_INET, type | SOCK_CLOEXEC | SOCK_NONBLOCK, protocol), "open a socket"));
  });
  return made;
}

Fd WorldHost::dial(const std::string& address, int port) const {
  Fd client = socket(SOCK_STREAM);
  if (connect(client.get(), destination(*this, address, port).get(), sizeof(sockaddr_in)) < 0 && errno != EINPROGRESS)
    return {};
  Endpoint peer("0.0.0.0", 0);
  socklen_t size = sizeof(sockaddr_in);
  const bool is_connected =
      wait_for(client.get(), POLLOUT, soon()) && getpeername(client.get(), peer.get(), &size) == 0;
  return is_connected ? std::move(client) : Fd();
}

bool WorldHost::send_datagram(const Fd& from, const std::string& address, int port, std::string_view bytes) const {
  return sendto(from.get(), bytes.data(), bytes.size(), 0, destination(*this, address, port).get(),
                sizeof(sockaddr_in)) == std::ssize(bytes);
}

bool WorldHost::receives_datagram(const Fd& at) const {
  Endpoint sender("0.0.0.0", 0);
  socklen_t size = sizeof(sockaddr_in);
  char byte = 0;
  return arrives(at) && recvfrom(at.get(), &byte, 1, 0, sender.get(), &size) == 1;
}

std::string WorldHost::output_of(const std::string& script) const {
  return run_tool(
      {.arguments = {"sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; " + script}, .network_namespace = network_namespace});
}

void WorldHost::run(const std::string& script) const { output_of(script); }

Service::Service(const WorldHost& machine, const std::string& address, int number)
    : port(number), tcp(machine.socket(SOCK_STREAM)), udp(machine.socket(SOCK_DGRAM)) {
  const int on = 1;
  setsockopt(tcp.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  for (const Fd* each : {&tcp, &udp})
    checked(bind(each->get(), Endpoint(address, port).get(), sizeof(sockaddr_in)), "bind a stand-in");
  checked(listen(tcp.get(), 16), "listen");
}

Fd Service::accept() const { return arrives(tcp) ? Fd(accept4(tcp.get(), nullptr, nullptr, SOCK_CLOEXEC)) : Fd(); }

bool Service::answers_tcp(const WorldHost& client, const std::string& address) const {
  const Fd near = client.dial(address, port);
  const Fd far = near ? accept() : Fd();
  char byte = 0;
  return far && client.send(near.get(), "?", 1, MSG_NOSIGNAL) == 1 && arrives(far) && read(far.get(), &byte, 1) == 1 &&
         write(far.get(), "!", 1) == 1 && arrives(near) && client.recv(near.get(), &byte, 1, 0) == 1;
}

bool Service::answers_udp(const WorldHost& client, const std::string& address) const {
  const Fd near = client.socket(SOCK_DGRAM);
  const int on = 1;
  setsockopt(near.get(), SOL_IP, IP_RECVERR, &on, sizeof on);  // so that a refusal ends the wait
  if (!client.send_datagram(near, address, port)) return false;
  std::array<pollfd, 2> waits{{{udp.get(), POLLIN, 0}, {near.get(), 0, 0}}};
  poll(waits.data(), waits.size(), kPatience.count());
  Endpoint sender("0.0.0.0", 0);
  socklen_t size = sizeof(sockaddr_in);
  char byte = 0;
  if (recvfrom(udp.get(), &byte, 1, 0, sender.get(), &size) != 1) return false;
  sendto(udp.get(), "!", 1, 0, sender.get(), size);
  const bool answered = client.receives_datagram(near);
  EXPECT_TRUE(answered) << "a datagram to " << address << " arrived, but its answer did not";
  return answered;
}

PlayedGuest::PlayedGuest(const NetworkPlug& plug, const std::string& address) {
  if (plug.tap < 0) {
    namespace_ = current_network_namespace();
    network_namespace = namespace_.get();
    device_ = memory_file("guard", read_file(path_of(plug.guard_library)));  // each copy has its own state
    setenv("TERCET_GUARD_FD", std::to_string(plug.guard_rules).c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
    EXPECT_EQ(dlopen(path_of(device_.get()).c_str(), RTLD_NOW | RTLD_NOLOAD), nullptr)
        << "an old guard is still loaded";
    guard_ = dlopen(path_of(device_.get()).c_str(), RTLD_NOW);
    if (guard_ == nullptr) throw Error(Fault::internal, "cannot load the guard");
    const auto take = [&]<class Call>(Call& call, const char* name) {
      call = reinterpret_cast<Call>(dlsym(guard_, name));
    };
    take(connect, "connect");
    take(send, "send");
    take(recv, "recv");
    take(sendto, "sendto");
    take(recvfrom, "recvfrom");
    like_libslirp = true;
    return;
  }
  in_network_namespace(-1, [&] {
    namespace_ = current_network_namespace();
    device_ = open_file("/dev/net/tun", O_RDWR | O_NONBLOCK);
    ifreq request{};
    std::string_view("eth0").copy(request.ifr_name, IFNAMSIZ - 1);
    request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
    checked(ioctl(device_.get(), TUNSETIFF, &request), "create a tap");
  });
  network_namespace = namespace_.get();
  run("ip link set eth0 up; ip address add " + address + "/16 dev eth0; ip route add default via " + kGatewayAddress);
  cable_ = std::jthread([this, tap = plug.tap](const std::stop_token& stop) {
    const auto following = stop_signal_.follow(stop);
    copy_frames(tap, device_.get(), stop_signal_.fd());
  });
}

PlayedGuest::~PlayedGuest() {
  if (guard_ != nullptr) dlclose(guard_);
}

void NetworkWorld::SetUp() {
  if (unshare(CLONE_NEWNET | CLONE_NEWNS) < 0 || access("/dev/net/tun", W_OK) < 0)
    GTEST_SKIP() << "needs root, network namespaces and /dev/net/tun";
  checked(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "make mounts private");
  folder_ = std::filesystem::temp_directory_path() / ("tercet-net-" + to_hex(random_bytes(6)));
  std::filesystem::create_directory(folder_);
  use_resolver(kFarServer);
  checked(mount((folder_ / "resolv.conf").c_str(), "/etc/resolv.conf", nullptr, MS_BIND, nullptr), "mount resolv.conf");
  host_.network_namespace = namespaces_.emplace_back(current_network_namespace()).get();
  host_.run("ip link set lo up; echo 0 > /proc/sys/net/ipv4/ip_forward");  // a new namespace copies its parent's
  internet_ = attach("uplink", "192.0.2");
  internet_.run("ip route add local 203.0.113.0/24 dev lo");
  host_.run("ip route add default via 192.0.2.2");
}

void NetworkWorld::TearDown() {
  if (folder_.empty()) return;
  umount2("/etc/resolv.conf", MNT_DETACH);
  std::filesystem::remove_all(folder_);
}

std::unique_ptr<Network> NetworkWorld::open(const NetworkOptions& options, const std::string& server) const {
  return Network::open(options, folder_ / server);
}

WorldHost NetworkWorld::attach(const std::string& link, const std::string& subnet) {
  const WorldHost machine{namespaces_.emplace_back(new_namespace()).get()};
  host_.run("ip link add " + link + " type veth peer name eth0 netns " + path_of(machine.network_namespace) +
            "; ip address add " + subnet + ".1/24 dev " + link + "; ip link set " + link + " up");
  machine.run("ip link set lo up; ip address add " + subnet + ".2/24 dev eth0; ip link set eth0 up;" +
              "ip route add default via " + subnet + ".1");
  return machine;
}

WorldHost NetworkWorld::start_container() {
  const WorldHost container = attach("port", "172.17.0");
  host_.run(R"(
    ip address flush dev port; ip link add docker0 up type bridge; ip link set port master docker0
    ip address add 172.17.0.1/24 dev docker0; echo 1 > /proc/sys/net/ipv4/ip_forward
    nft 'table ip docker { chain publish { type nat hook prerouting priority dstnat;
         fib daddr type local tcp dport 8080 dnat to 172.17.0.2:80; }; }')");
  return container;
}

void NetworkWorld::use_resolver(const std::string& address) const {
  std::ofstream(folder_ / "resolv.conf") << "nameserver " << address << "\n";
}

}  // namespace tercet::sandbox
