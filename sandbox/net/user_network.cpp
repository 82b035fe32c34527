#include <fcntl.h>
#include <unistd.h>

#include <cstddef>
#include <mutex>
#include <set>

#include "common/error.h"
#include "common/fd.h"
#include "net/guard_rules.h"
#include "net/modes.h"
#include "net/name_gate.h"
#include "net/netlink.h"
#include "net/resolver.h"

namespace tercet::sandbox {

std::string_view guard_library_bytes();

namespace {

constexpr const char* kRulesExtension = ".rules";
constexpr std::size_t kGuardRevisionOffset = sizeof(GuardRules);
static_assert(sizeof(GuardFile) == kGuardRevisionOffset + sizeof(std::uint32_t) + 2 * sizeof(GuardTable));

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
      checked(ftruncate(file.get(), sizeof(GuardFile)), "size a sandbox's network rules");
      return std::make_unique<Slot>(*this, number, std::move(file), GuardRules::kVersion, false);
    } catch (const Error&) {
      unlink(rules_path(number).c_str());
      throw;
    }
  }

  std::unique_ptr<NetworkSlot> adopt(int number, int /*vmm_pid*/) override {
    Fd file = open_file(rules_path(number), O_RDWR);
    GuardRules rules;
    read_at(file.get(), {reinterpret_cast<char*>(&rules), sizeof rules}, 0);
    if (rules.version == 0 || rules.version > GuardRules::kVersion)
      throw Error(Fault::corrupt, rules_path(number).string() + " has an unknown version");
    rules.host_ports = first_rules_.host_ports;
    if (!outbound_) rules.outbound_period = 0;
    write_at(file.get(), bytes_of(rules), 0);
    const std::scoped_lock lock(mutex_);
    return std::make_unique<Slot>(*this, number, std::move(file), rules.version, true);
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
    Slot(UserNetwork& network, int number, Fd file, std::uint32_t version, bool adopted)
        : network_(network),
          number_(number),
          file_(std::move(file)),
          read_only_(open_file(network.rules_path(number), O_RDONLY)),
          has_tables_(version > 1),
          narrowed_(adopted && has_tables_) {
      network_.numbers_.insert(number_);
    }

    ~Slot() override {
      close_gate();
      const std::scoped_lock lock(network_.mutex_);
      unlink(network_.rules_path(number_).c_str());
      network_.numbers_.erase(number_);
    }

    int number() const override { return number_; }
    NetworkPlug plug() const override {
      return {.guard_library = network_.library_.get(), .guard_rules = read_only_.get()};
    }

    bool takes_any_rules() const override { return has_tables_; }

    void set_rules(const OutboundRules& rules) override {
      const OutboundPolicy policy(rules);
      const std::scoped_lock lock(mutex_);
      if (!network_.outbound_ || policy.is_shut() || (!has_tables_ && !policy.is_open())) {
        switch_outbound(false);
        close_gate();
        return;
      }
      if (narrowed_ || !policy.is_open()) narrow_to(policy);
      switch_outbound(true);
    }

   private:
    // A gate stays when its domains go, for the connections that are still allowed.
    void narrow_to(const OutboundPolicy& policy) {
      narrowed_ = true;
      if (gate_)
        gate_->set_policy(policy);
      else if (policy.has_domains())
        gate_ = std::make_unique<NameGate>(-1, policy);
      GuardTable table{.gate = policy.has_domains() ? gate_->ports() : GatePorts(),
                       .refused_count = static_cast<std::uint32_t>(policy.refused().size())};
      std::ranges::copy(policy.refused(), table.refused.begin());

      std::uint32_t revision = 0;
      read_at(file_.get(), {reinterpret_cast<char*>(&revision), sizeof revision}, kGuardRevisionOffset);
      ++revision;
      write_at(file_.get(),
               bytes_of(table).substr(0, offsetof(GuardTable, refused) + table.refused_count * sizeof(AddressRange)),
               kGuardRevisionOffset + sizeof revision + revision % 2 * sizeof table);
      write_at(file_.get(), bytes_of(revision), kGuardRevisionOffset);
      if (gate_) set_gate_lock(F_WRLCK);
      narrowed_ = !policy.is_open();
    }

    void set_gate_lock(short type) const {
      const struct flock whole{.l_type = type, .l_whence = SEEK_SET};
      if (fcntl(file_.get(), F_OFD_SETLK, &whole) < 0 && type != F_UNLCK) throw_errno("lock a sandbox's network rules");
    }

    void close_gate() {
      if (gate_) set_gate_lock(F_UNLCK);
      gate_.reset();
    }

    void switch_outbound(bool allowed) {
      GuardRules rules;
      const std::span<char> head(reinterpret_cast<char*>(&rules), offsetof(GuardRules, host_ports));
      read_at(file_.get(), head, 0);
      if (allowed) {
        if (rules.outbound_period == 0) rules.outbound_period = ++rules.last_period;
        rules.resolver = parse_ipv4(host_resolver()).value_or(kLoopback);
      } else {
        rules.outbound_period = 0;
      }
      write_at(file_.get(), {head.data(), head.size()}, 0);
    }

    UserNetwork& network_;
    int number_;
    Fd file_;
    Fd read_only_;
    bool has_tables_;
    bool narrowed_;  // whether the table in force may refuse anything
    std::unique_ptr<NameGate> gate_;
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
