#include "cluster/charter.h"

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/fd.h"

namespace tercet::sandbox {
namespace {

constexpr int kFleetVersion = 1;
constexpr const char* kCharterKey = "charter";  // in etcd and in the bucket
constexpr const char* kFoundedKey = "founded";  // once the bucket has it too

}  // namespace

Charter open_charter(Etcd& etcd, Bucket& bucket, const std::string& api_key_if_first) {
  const bool was_founded = etcd.read(kFoundedKey).has_value();
  bucket.prepare(!was_founded);
  const std::optional<std::string> mark = bucket.get(kCharterKey);
  if (!mark && was_founded)
    throw Error(Fault::invalid, "the fleet in this etcd uses another bucket: give the --s3 that its members have");
  if (!mark) {
    const Json draft{{"version", kFleetVersion}, {"id", to_hex(random_bytes(16))}, {"api_key", api_key_if_first}};
    etcd.transact({Etcd::absent(kCharterKey)}, {Etcd::put(kCharterKey, draft.dump())});
  }

  const std::string text = etcd.read(kCharterKey).value_or(Etcd::Entry{.value = "{}"}).value;
  const Json charter = parse_json(text);
  if (const int version = charter.value("version", kFleetVersion); version != kFleetVersion)
    throw Error(Fault::corrupt, "the fleet has format version " + std::to_string(version) +
                                    ", and this release reads version " + std::to_string(kFleetVersion));
  const std::string id = charter.value("id", "");
  if (id.empty() || mark.value_or(id) != id)
    throw Error(Fault::invalid,
                "the bucket belongs to a fleet that this etcd does not know. Give that fleet's --etcd, restore etcd's "
                "data, or name another bucket or prefix in --s3");
  if (!mark) bucket.put(kCharterKey, id);
  if (!was_founded) etcd.transact({}, {Etcd::put(kFoundedKey)});
  return {charter.at("api_key"), {kCharterKey, Etcd::Condition::Test::value_is, text}};
}

void probe_bucket(Bucket& bucket) { bucket.get(kCharterKey); }

}  // namespace tercet::sandbox
