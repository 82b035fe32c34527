#include "cluster/steward.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "os/nap.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::milliseconds kReconcileInterval{100};
constexpr std::chrono::seconds kPatienceWithRequests{10};  // of a drain, since a move cuts a sandbox's open ones

}  // namespace

Steward::Steward(Membership& membership, FleetCatalog& catalog, Custody& custody, Collector collector,
                 std::chrono::seconds collect_every, Describe describe)
    : membership_(membership),
      catalog_(catalog),
      custody_(custody),
      collector_(std::move(collector)),
      describe_(std::move(describe)) {
  report();
  const Interval often = [this] { return membership_.report_interval(); };
  repeat("settle what is this member's", [] { return kReconcileInterval; }, [this](const auto&) { reconcile(); });
  repeat("report to the fleet", often, [this](const auto&) { report(); });
  repeat("move sandboxes", often, [this](const auto& stop) { move_sandboxes(stop); });
  repeat("reach the bucket", often, [bucket = catalog_.bucket()](const auto&) {
    if (bucket->is_failing()) probe_bucket(*bucket);  // since no work comes here meanwhile
  });
  repeat("collect the bucket", [=] { return collect_every; }, [this](const auto& stop) { collect(stop); });
}

void Steward::repeat(const char* what, Interval interval, std::function<void(const std::stop_token&)> duty) {
  threads_.emplace_back([what, interval = std::move(interval), duty = std::move(duty)](const std::stop_token& stop) {
    for (Deadline silent_until; nap(stop, interval());) {
      try {
        duty(stop);
      } catch (const std::exception& error) {
        if (Clock::now() < silent_until) continue;
        spdlog::error("cannot {}: {}", what, error.what());
        silent_until = Clock::now() + std::chrono::minutes(1);
      }
    }
  });
}

void Steward::report() {
  const std::scoped_lock lock(reporting_);
  membership_.publish(describe_());
  membership_.refresh();
}

void Steward::reconcile() {
  owes_reconciling_ |= catalog_.has_doubts();
  if (!owes_reconciling_ && membership_.is_confirmed()) return;
  owes_reconciling_ = !custody_.reconcile();
}

void Steward::move_sandboxes(const std::stop_token& stop) {
  if (!membership_.is_sure()) return;
  catalog_.depot().follow_collector();
  const std::vector<Member> members = membership_.members();
  const auto self = std::ranges::find(members, membership_.id(), &Member::id);
  if (self == members.end() || self->state != MemberState::draining) {
    last_seen_up_ = Clock::now();
    custody_.take_orphans(stop);
  } else if (member_for(members, "", false) != nullptr) {
    custody_.drain(Clock::now() - last_seen_up_ > kPatienceWithRequests ? Departure::now : Departure::if_idle, stop);
  }
}

void Steward::collect(const std::stop_token& stop) {
  const std::vector<Member> members = membership_.members();
  const Member* chosen = member_for(members, "collector", false);
  if (chosen == nullptr || chosen->id != membership_.id() || !membership_.is_sure()) {
    collector_.conclude();
    return;
  }
  const std::int64_t term = membership_.term();
  const std::size_t removed =
      collector_.pass([&] { return !stop.stop_requested() && membership_.is_sure() && membership_.term() == term; });
  if (removed > 0) spdlog::info("removed {} unreferenced objects from the bucket", removed);
}

}  // namespace tercet::sandbox
