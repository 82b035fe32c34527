#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "remote/etcd.h"

namespace tercet::sandbox {

inline constexpr const char* kSentenceKey = "collection";
inline constexpr const char* kLayerObjects = "layers/";
inline constexpr const char* kManifestObjects = "manifests/";

// The objects that the latest pass of the collector may remove. Objects are named by content, so a commit can bring an
// unreferenced one back into use. Each commit therefore holds only if the sentence that it has seen still stands.
struct Sentence {
  static constexpr std::size_t kMarkDigits = 12;     // of a name; a false match only delays a commit
  static constexpr std::size_t kMostMarks = 50'000;  // etcd takes 1.5 MiB in a request

  std::uint64_t pass = 0;
  bool done = true;  // every removal has been confirmed
  std::string author = "nobody";
  std::set<std::string> marks;
  std::int64_t revision = 0;

  static Sentence decode(const std::optional<Etcd::Entry>& stored);
  std::string encode() const;

  static std::string mark_of(const std::string& name) { return name.substr(0, kMarkDigits); }
  bool covers(const std::string& name) const { return marks.contains(mark_of(name)); }
  Etcd::Condition stands() const { return Etcd::unchanged(kSentenceKey, revision); }
};

}  // namespace tercet::sandbox
