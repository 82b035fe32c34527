#pragma once

#include <string>

#include "remote/bucket.h"
#include "remote/etcd.h"

namespace tercet::sandbox {

// What makes one etcd and one bucket a fleet. The first member writes it to both, and all others check it: with another
// fleet's etcd, or one that has lost its data, every object would count as unreferenced.
struct Charter {
  std::string api_key;
  Etcd::Condition stands;  // fails once etcd is no longer the one that it was
};

Charter open_charter(Etcd& etcd, Bucket& bucket, const std::string& api_key_if_first);
void probe_bucket(Bucket& bucket);  // throws unless it answers

}  // namespace tercet::sandbox
