#pragma once

#include <vector>

#include "manager/drive_order.h"
#include "manager/templates.h"
#include "protocol/messages.h"

namespace tercet::sandbox {

// The data disks of one new sandbox. They are ranges added to the end of its one disk, so from then on every snapshot
// holds them, and the host keeps no other record of them.
class Drives {
 public:
  // Fetches and formats what is not cached yet.
  Drives(Services& services, Templates& templates, DriveOrders orders);

  StoredSnapshot added_to(StoredSnapshot origin);
  // In a guest that has started from the result of added_to().
  void mount(const GuestLease& guest) const;
  bool empty() const { return drives_.empty(); }

 private:
  enum class Changes : std::uint8_t { never, seldom, at_any_time };

  struct Contents {
    Snapshot image;
    Snapshot writable;
  };

  Snapshot image_files(const std::string& reference);
  std::shared_ptr<Layer> layer_of(const Image& image);
  Snapshot empty_files(int size_mib);
  Snapshot cached(const std::string& name, Changes changes, const std::function<Snapshot(SourceRecord&)>& make);

  Services& services_;
  Templates& templates_;
  std::vector<wire::Drive> drives_;
  std::vector<Contents> contents_;
};

}  // namespace tercet::sandbox
