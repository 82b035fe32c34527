#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manager/records.h"
#include "remote/etcd.h"

namespace tercet::sandbox {

inline constexpr const char* kSourceKeys = "sources/";

struct EtcdChange {
  std::vector<Etcd::Condition> conditions;
  std::vector<Etcd::Operation> operations;
};

// A fleet's templates, snapshots and cached steps in etcd. Each has a key for its name and for each field that it is
// looked up by, so that no request but a listing reads them all. Thread-safe.
class SourceTable {
 public:
  explicit SourceTable(Etcd& etcd) : etcd_(etcd) {}

  std::vector<SourceRecord> all() const;  // newest first
  std::vector<SourceRecord> with(SourceField field, const std::string& value) const;
  std::optional<SourceRecord> find(const std::string& id_or_name) const;

  // What stores them, in place of any of the same id or name. Its conditions fail if one of the names moves first.
  EtcdChange plan_put(const std::vector<SourceRecord>& sources) const;
  void remove(const std::string& id) const;

  static std::string snapshot_in(const Etcd::Entry& stored);

 private:
  Etcd& etcd_;
};

}  // namespace tercet::sandbox
