#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace tercet::sandbox {

inline constexpr std::size_t kMostDrives = 8;  // that one create adds

// A data disk that a new sandbox is to have: an image's files, writable room, or the room laid over the files.
struct DriveOrder {
  std::string path;
  std::string image;
  std::string sub_path;  // the folder of the image that is shown
  int writable_mib = 0;

  bool operator==(const DriveOrder&) const = default;
};

using DriveOrders = std::vector<DriveOrder>;

}  // namespace tercet::sandbox
