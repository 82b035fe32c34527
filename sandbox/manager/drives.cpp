#include "manager/drives.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "manager/guest_disk.h"
#include "protocol/guest_call.h"

namespace tercet::sandbox {
namespace {

// A registry is asked what a tag means at most this often, however many sandboxes use it.
constexpr std::chrono::minutes kDriveFreshness{5};
constexpr std::chrono::seconds kMountLimit{60};

bool is_lost_data(const Error& error) { return error.fault() == Fault::corrupt || error.fault() == Fault::not_found; }

}  // namespace

Drives::Drives(Services& services, Templates& templates, DriveOrders orders)
    : services_(services), templates_(templates) {
  std::ranges::sort(orders, {}, &DriveOrder::path);  // so that one may be inside another
  for (const DriveOrder& order : orders) {
    drives_.push_back({.path = order.path, .sub_path = order.sub_path});
    contents_.push_back({order.image.empty() ? Snapshot() : image_files(order.image),
                         order.writable_mib == 0 ? Snapshot() : empty_files(order.writable_mib)});
  }
}

// Kept like a build's cached step, so that it goes when it has long been unused. No user's name has a tab.
Snapshot Drives::cached(const std::string& name, Changes changes, const std::function<Snapshot(SourceRecord&)>& make) {
  const Templates::Turn turn(templates_, name);
  const WallTime now = std::chrono::system_clock::now();
  std::optional<SourceRecord> known;
  std::optional<StoredSnapshot> stored;
  try {
    known = services_.catalog.find_source(name);
    if (known) stored = services_.catalog.open(known->snapshot, services_.store);
  } catch (const Error& error) {
    if (!is_lost_data(error)) throw;
    spdlog::warn("making a drive's contents again: {}", error.what());
  }
  const bool is_fresh = known && stored && now - known->info.created_at < kDriveFreshness;
  if (stored && is_fresh && changes != Changes::at_any_time) return stored->contents;

  SourceRecord record = known.value_or(SourceRecord{.info = {.id = new_id(kCachedStepPrefix), .name = name}});
  record.info.created_at = now;
  if (!stored || changes != Changes::never) stored = store_snapshot(make(record), services_.store);
  if (!is_fresh || stored->id != record.snapshot) services_.catalog.put({record}, *stored);
  return stored->contents;
}

Snapshot Drives::image_files(const std::string& reference) {
  Changes changes = reference.find("@sha256:") == std::string::npos ? Changes::seldom : Changes::never;
  if (is_local_image(reference)) changes = Changes::at_any_time;
  return cached("\tdrive " + reference, changes, [&](SourceRecord& record) {
    const Image image = templates_.fetch(reference, services_.options.progress);
    const std::shared_ptr<Layer> layer = layer_of(image);
    record.image_digest = image.digest;
    record.image_layer = layer->name();
    Snapshot files{.disk_bytes = layer->size()};
    files.disk.assign({{0, layer->size()}, layer, 0});
    return files;
  });
}

// A data set may be far larger than what is read of it, so its blocks are checked only as the guest reads them.
std::shared_ptr<Layer> Drives::layer_of(const Image& image) {
  for (const SourceRecord& source : services_.catalog.sources_with(SourceField::image_digest, image.digest)) {
    try {
      return services_.store.open(source.image_layer);
    } catch (const Error& error) {
      if (!is_lost_data(error)) throw;
    }
  }
  return templates_.image_layer(image, services_.options.progress);
}

Snapshot Drives::empty_files(int size_mib) {
  return cached("\tempty drive " + std::to_string(size_mib), Changes::never,
                [&](SourceRecord& /*record*/) { return empty_file_system(size_mib, services_.store); });
}

StoredSnapshot Drives::added_to(StoredSnapshot origin) {
  if (empty()) return origin;
  Snapshot whole = origin.contents;
  const auto append = [&](const Snapshot& part) {
    const Range range = append_partition(whole, part);
    return wire::DiskRange{range.start, range.length};
  };
  for (std::size_t index = 0; index < drives_.size(); ++index) {
    drives_[index].image = append(contents_[index].image);
    drives_[index].writable = append(contents_[index].writable);
  }
  return store_snapshot(std::move(whole), services_.store);
}

void Drives::mount(const GuestLease& guest) const try {
  const Deadline deadline = Clock::now() + kMountLimit;
  GuestCall(*guest.link, wire::AttachDrives{drives_, guest.sandbox.defaults.user}, deadline)
      .expect<wire::Done>(deadline);
} catch (const wire::Refusal& refusal) {
  if (std::string_view(refusal.what()).starts_with("malformed guest message: unknown kind"))
    throw Error(
        Fault::invalid,
        "cannot attach drives: the snapshot's guest was booted by a release that had none. Start a sandbox from "
        "it, pause that without its memory, resume it, and take a new snapshot");
  throw Error(Fault::invalid, std::string("cannot attach a drive: ") + refusal.what());
}

}  // namespace tercet::sandbox
