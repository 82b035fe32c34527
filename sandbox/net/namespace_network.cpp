#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <atomic>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "common/error.h"
#include "net/host_rules.h"
#include "net/modes.h"
#include "net/slot_namespace.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMostIdleSlots = 64;

// A link's group says which server it belongs to. It stays the same over a restart, and differs in a copy of the
// folder.
std::uint32_t link_group_of(const std::filesystem::path& folder) {
  struct stat status{};
  checked(stat(folder.c_str(), &status), "read the network's folder");
  constexpr std::uint64_t kMixer = 0x9E3779B97F4A7C15;
  return 1U << 30 | static_cast<std::uint32_t>((status.st_dev * kMixer + status.st_ino) * kMixer >> 34);
}

class NamespaceNetwork final : public Network {
 public:
  NamespaceNetwork(const NetworkOptions& options, std::uint32_t group)
      : outbound_(options.outbound), group_(group), host_(options, group) {
    idle_.push_back(create());
  }

  std::string mode() const override { return "namespaces"; }

  std::unique_ptr<NetworkSlot> acquire() override {
    std::unique_ptr<SlotNamespace> space = take_idle();
    return std::make_unique<Slot>(*this, space ? std::move(space) : create());
  }

  std::unique_ptr<NetworkSlot> adopt(int number, int vmm_pid) override {
    auto space = std::make_unique<SlotNamespace>(group_, number, vmm_pid);
    if (!outbound_) space->set_policy(OutboundPolicy(OutboundRules::off()));
    remember(*space);
    return std::make_unique<Slot>(*this, std::move(space));
  }

  void sweep() override {
    {
      const std::scoped_lock lock(creation_, mutex_);
      Links links;
      for (const Link& link : links.all())
        if (link.group == group_ && !link_names_.contains(link.name)) links.remove(link.index);
    }
    HostRules::sweep();
  }

 private:
  class Slot final : public NetworkSlot {
   public:
    Slot(NamespaceNetwork& network, std::unique_ptr<SlotNamespace> space)
        : network_(network), space_(std::move(space)) {}
    ~Slot() override { network_.release(std::move(space_)); }

    int number() const override { return space_->number(); }
    void lend_tap(unsigned account) override { space_->lend_tap(account); }
    NetworkPlug plug() const override { return space_->plug(); }
    void set_rules(const OutboundRules& rules) override {
      space_->set_policy(OutboundPolicy(network_.outbound_ ? rules : OutboundRules::off()));
    }

   private:
    NamespaceNetwork& network_;
    std::unique_ptr<SlotNamespace> space_;
  };

  std::unique_ptr<SlotNamespace> create() {
    const std::shared_lock lock(creation_);
    auto space = std::make_unique<SlotNamespace>(
        group_, [this] { return kFirstSlot + static_cast<int>(next_number_++ % kSlotCount); });
    remember(*space);
    return space;
  }

  void remember(const SlotNamespace& space) {
    const std::scoped_lock lock(mutex_);
    link_names_.insert(host_link_name(space.number()));
  }

  std::unique_ptr<SlotNamespace> take_idle() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return nullptr;
    std::unique_ptr<SlotNamespace> space = std::move(idle_.back());
    idle_.pop_back();
    return space;
  }

  void release(std::unique_ptr<SlotNamespace> space) noexcept {
    bool reusable = !space->adopted();
    try {
      space->wipe();
    } catch (const std::exception& error) {
      spdlog::warn("network slot {} is not used again: {}", space->number(), error.what());
      reusable = false;
    }
    const std::scoped_lock lock(mutex_);
    if (reusable && idle_.size() < kMostIdleSlots)
      idle_.push_back(std::move(space));
    else
      link_names_.erase(host_link_name(space->number()));
  }

  bool outbound_;
  std::uint32_t group_;
  HostRules host_;
  // A random start keeps servers apart even when they cannot see one another's links, as in two containers.
  std::atomic<std::uint32_t> next_number_ = value_from<std::uint32_t>(random_bytes(4));
  std::shared_mutex creation_;  // a sweep must not meet a link that is not yet remembered
  std::mutex mutex_;
  std::set<std::string> link_names_;
  std::vector<std::unique_ptr<SlotNamespace>> idle_;
};

}  // namespace

std::unique_ptr<Network> open_namespace_network(const NetworkOptions& options, const std::filesystem::path& folder) {
  return std::make_unique<NamespaceNetwork>(options, link_group_of(folder));
}

}  // namespace tercet::sandbox
