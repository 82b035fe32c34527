#include <fcntl.h>
#include <unistd.h>

#include <cstddef>
#include <mutex>
#include <set>

#include "common/error.h"
#include "common/fd.h"
#include "net/guard_rules.h"
#include "net/modes.h"
#include "net/netlink.h"
#include "net/resolver.h"

namespace tercet::sandbox {

std::string_view guard_library_bytes();

namespace {

constexpr const char* kRulesExtension = ".rules";

class UserNetwork final : public Network {
 public:
  UserNetwork(const NetworkOptions& options, std::filesystem::path folder)
      : outbound_(options.outbound),
        folder_(std::move(folder)),
        library_(memory_file("tercet-guard", guard_library_bytes())) {
    checked(fcntl(library_.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK), "seal the network guard");
    for (const std::uint16_t port : options.host_ports) first_rules_.open_port(port);
  }

  std::string mode() const override { return "user"; }

  std::unique_ptr<NetworkSlot> acquire() override {
    const std::scoped_lock lock(mutex_);
    int number = 0;
    // A file that is not ours yet may belong to a VMM that is still to be adopted.
    while (numbers_.contains(number) || std::filesystem::exists(rules_path(number))) ++number;
    try {
      Fd file = open_file(rules_path(number), O_RDWR | O_CREAT | O_EXCL);
      write_at(file.get(), bytes_of(first_rules_), 0);
      return std::make_unique<Slot>(*this, number, std::move(file));
    } catch (const Error&) {
      unlink(rules_path(number).c_str());
      throw;
    }
  }

  std::unique_ptr<NetworkSlot> adopt(int number, int /*vmm_pid*/) override {
    Fd file = open_file(rules_path(number), O_RDWR);
    GuardRules rules;
    read_at(file.get(), {reinterpret_cast<char*>(&rules), sizeof rules}, 0);
    if (rules.version != GuardRules::kVersion)
      throw Error(Fault::corrupt, rules_path(number).string() + " has an unknown version");
    rules.host_ports = first_rules_.host_ports;
    if (!outbound_) rules.outbound_period = 0;
    write_at(file.get(), bytes_of(rules), 0);
    const std::scoped_lock lock(mutex_);
    return std::make_unique<Slot>(*this, number, std::move(file));
  }

  void sweep() override {
    const std::scoped_lock lock(mutex_);
    std::set<std::filesystem::path> in_use;
    for (const int number : numbers_) in_use.insert(rules_path(number));
    for (const auto& entry : std::filesystem::directory_iterator(folder_))
      if (entry.path().extension() == kRulesExtension && !in_use.contains(entry.path())) unlink(entry.path().c_str());
  }

 private:
  class Slot final : public NetworkSlot {
   public:
    // With the network's mutex held.
    Slot(UserNetwork& network, int number, Fd file)
        : network_(network),
          number_(number),
          file_(std::move(file)),
          read_only_(open_file(network.rules_path(number), O_RDONLY)) {
      network_.numbers_.insert(number_);
    }

    ~Slot() override {
      const std::scoped_lock lock(network_.mutex_);
      unlink(network_.rules_path(number_).c_str());
      network_.numbers_.erase(number_);
    }

    int number() const override { return number_; }
    NetworkPlug plug() const override {
      return {.guard_library = network_.library_.get(), .guard_rules = read_only_.get()};
    }

    void set_outbound(bool allowed) override {
      const std::scoped_lock lock(mutex_);
      GuardRules rules;
      const std::span<char> head(reinterpret_cast<char*>(&rules), offsetof(GuardRules, host_ports));
      read_at(file_.get(), head, 0);
      if (allowed && network_.outbound_) {
        if (rules.outbound_period == 0) rules.outbound_period = ++rules.last_period;
        rules.resolver = parse_ipv4(host_resolver()).value_or(kLoopback);
      } else {
        rules.outbound_period = 0;
      }
      write_at(file_.get(), {head.data(), head.size()}, 0);
    }

   private:
    UserNetwork& network_;
    int number_;
    Fd file_;
    Fd read_only_;
    std::mutex mutex_;
  };

  std::filesystem::path rules_path(int number) const { return folder_ / (std::to_string(number) + kRulesExtension); }

  bool outbound_;
  std::filesystem::path folder_;
  Fd library_;
  GuardRules first_rules_;
  std::mutex mutex_;
  std::set<int> numbers_;
};

}  // namespace

std::unique_ptr<Network> open_user_network(const NetworkOptions& options, const std::filesystem::path& folder) {
  return std::make_unique<UserNetwork>(options, folder);
}

}  // namespace tercet::sandbox
