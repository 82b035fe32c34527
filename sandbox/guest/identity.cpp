#include "guest/identity.h"

#include <fcntl.h>
#include <linux/random.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <ctime>

#include "guest/refusal.h"
#include "net/network.h"

namespace tercet::sandbox::agent {
namespace {

// Of one length whatever the name, so that it is replaced in place and the user's own lines stay.
std::string own_hosts_line(const std::string& hostname) {
  std::string line = "127.0.1.1\t" + hostname;
  line.append(HOST_NAME_MAX - std::min<std::size_t>(hostname.size(), HOST_NAME_MAX), ' ');
  return line + "\n";
}

// A link rather than a mount, so that `sed -i` and others that replace the file still work.
Fd file_in_memory(const std::string& name, const std::string& contents) {
  const std::string path = "/run/tercet/" + name;
  const std::string link = "/etc/" + name;
  mkdir("/run/tercet", 0755);
  Fd file = open_file(path, O_RDWR | O_CREAT, 0644);
  write_at(file.get(), contents, 0);
  unlink(link.c_str());
  if (symlink(path.c_str(), link.c_str()) < 0) report_on_console("cannot replace " + link);
  return file;
}

void rewrite(int file, const std::string& line) {
  write_at(file, line, 0);
  const auto size = static_cast<off_t>(line.size());
  if (lseek(file, 0, SEEK_END) > size) checked(ftruncate(file, size), "shorten a file");
}

}  // namespace

void set_clock(std::int64_t time_ns) {
  const timespec time{time_ns / 1'000'000'000, time_ns % 1'000'000'000};
  if (clock_settime(CLOCK_REALTIME, &time) < 0) report_on_console("cannot set the clock");
}

IdentityKeeper::IdentityKeeper()
    : random_(open_file("/dev/urandom", O_RDWR)),
      hostname_file_(file_in_memory("hostname", "")),
      hosts_file_(file_in_memory("hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" +
                                              own_hosts_line("") + kGatewayAddress + "\thost.tercet.internal\n")),
      machine_id_file_(file_in_memory("machine-id", "")) {
  file_in_memory("resolv.conf", std::string("nameserver ") + kResolverAddress + "\n");
}

// Root may have filled /run or taken eth0 apart. That must not cost the guest its link.
void IdentityKeeper::apply(const wire::Identity& identity) {
  try_or_report([&] { reseed(identity.entropy); });
  set_clock(identity.time_ns);
  if (identity.hostname != hostname_) try_or_report([&] { rename(identity); });
  try_or_report([&] { interface_.set_address(identity.address); });
}

void IdentityKeeper::reseed(const std::string& entropy) {
  struct {
    int bits;
    int size;
    std::array<char, 32> bytes;
  } seed{};  // a rand_pool_info
  seed.size = static_cast<int>(entropy.copy(seed.bytes.data(), seed.bytes.size()));
  seed.bits = 8 * seed.size;
  checked(ioctl(random_.get(), RNDADDENTROPY, &seed), "add entropy");
  checked(ioctl(random_.get(), RNDRESEEDCRNG), "reseed the random number generator");
}

void IdentityKeeper::rename(const wire::Identity& identity) {
  const std::string old = std::exchange(hostname_, identity.hostname);
  checked(sethostname(hostname_.data(), hostname_.size()), "set the hostname");
  rewrite(hostname_file_.get(), hostname_ + "\n");
  rewrite(machine_id_file_.get(), identity.machine_id + "\n");

  std::array<char, 4096> start;
  const std::size_t size = checked(pread(hosts_file_.get(), start.data(), start.size(), 0), "read /etc/hosts");
  const std::size_t at = std::string_view(start.data(), size).find(own_hosts_line(old));
  if (at != std::string_view::npos) write_at(hosts_file_.get(), own_hosts_line(hostname_), at);
}

}  // namespace tercet::sandbox::agent
