#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "common/fd.h"
#include "vm/shape.h"

namespace tercet::sandbox {

inline constexpr std::size_t kMemberIdDigits = 12;

enum class MemberState : std::uint8_t { starting, up, draining, stopping, gone };
const char* name_of(MemberState state);

// What a member tells the others of itself.
struct Member {
  std::string id;
  std::string name;          // its host's
  std::string address;       // HOST:PORT
  std::string fingerprint;   // of its certificate; empty without TLS
  std::string requirements;  // of the snapshots that it restores
  Shape shape;               // of templates that are built on first use
  MemberState state = MemberState::starting;
  int cpus = 1;
  std::uint64_t running = 0;
  std::uint64_t paused = 0;
  std::uint64_t memory_mib = 0;
  std::uint64_t free_memory_mib = 0;
  bool has_room = false;  // for one more of that shape
  std::uint64_t builds = 0;
  std::string trouble;  // with any, it has no room

  std::string url() const { return (fingerprint.empty() ? "http://" : "https://") + address; }
  bool is_open() const { return state == MemberState::up && has_room; }
};

Fd connect_to_member(const std::string& address);  // Fault::unavailable

std::string encode_member(const Member& member);
Member decode_member(const std::string& text);

// The members that take new sandboxes, the best first: those with room, then those that run the fewest for each CPU.
// One that is `warm`, with the layers at hand, may run two more for each CPU. The seed breaks near ties, so that
// members that place at the same time do not all choose the same.
std::vector<Member> rank_members(std::vector<Member> members, const std::set<std::string>& warm, std::uint64_t seed);

// The same one for whoever asks, and the same after others have come or gone. Among those with room, if `needs_room`
// and any has some. Null if none is up.
const Member* member_for(const std::vector<Member>& members, const std::string& key, bool needs_room);

}  // namespace tercet::sandbox
