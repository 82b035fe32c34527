#pragma once

#include <memory>

#include "snapshot/snapshot.h"

namespace tercet::sandbox {

// A disk to boot from, with three partitions: the kernel's modules, the image, and an empty ext4 of the shape's size.
Snapshot new_guest_disk(const Shape& shape, const std::shared_ptr<Layer>& image, const LayerStore& store);
// The modules must be those of the kernel that boots, so they are put in before each boot.
void insert_modules(Snapshot& disk, const std::shared_ptr<Layer>& modules);

Snapshot empty_file_system(int size_mib, const LayerStore& store);  // a disk that is all one ext4
// Puts the whole disk of `part` after the end of `whole`'s, and says where. The partition table stays as it is.
Range append_partition(Snapshot& whole, const Snapshot& part);

}  // namespace tercet::sandbox
