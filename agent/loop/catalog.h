#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "loop/deployment.h"

namespace tercet::agent {

inline constexpr const char* kSendUpdateTool = "send_update";

enum class ToolHome : std::uint8_t { toolbox, local, sandbox, memory, delegate, log, outbox };

// The tools that one agent may use at present, and where each lives.
class Catalog {
 public:
  struct Found {
    ToolHome home;
    bool idempotent;
    std::string link;  // empty if it needs none
  };

  Catalog(Deployment& deployment, const AgentConfig& agent, bool has_long_result);

  const Offer& offer() const { return offer_; }
  std::optional<Found> find(const std::string& tool) const;

 private:
  void add(ToolHome home, ToolDescription tool);
  void keep_only(const AgentConfig& agent, const std::vector<std::string>& names);

  Deployment* deployment_;
  Offer offer_;
  std::map<std::string, ToolHome> homes_;
};

}  // namespace tercet::agent
