#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "api/api_options.h"
#include "manager/builder.h"
#include "manager/drive_order.h"

// The bodies of the control plane's requests. A wrong or unsupported field throws, and is named; an unknown one is
// passed over, because newer SDKs add fields.
namespace tercet::sandbox {

inline constexpr std::size_t kMaxRequestBytes = std::size_t{2} << 20;
inline constexpr std::size_t kMaxLabels = 1024;
inline constexpr std::size_t kMaxMetadataBytes = std::size_t{64} << 10;
inline constexpr std::size_t kMaxEnvironmentBytes = std::size_t{512} << 10;
inline constexpr int kMaxForks = 256;
inline constexpr int kMaxSeconds = 2'147'483'647;
inline constexpr std::chrono::seconds kDefaultTimeout{300};

// A size that the caller expects. Templates have one size, so it can only be confirmed.
struct SizeRequest {
  std::optional<int> cpus;
  std::optional<int> memory_mib;

  void check(const Shape& shape) const;
};

struct CreateRequest {
  SandboxOptions options;
  std::chrono::seconds timeout{};
  SizeRequest size;
  DriveOrders drives;
};

struct ResumeRequest {
  std::chrono::seconds timeout{};
  bool keep_memory = true;
  std::optional<bool> auto_pause;
  SizeRequest size;
};

struct PauseRequest {
  bool keep_memory = true;
  bool require_healthy_guest = false;
};

struct ForkRequest {
  int count = 1;
  std::chrono::seconds timeout{};
};

struct BuildRequest {
  std::string name;
  std::string image;
  Shape shape;
};

struct TagRequest {
  std::string target;
  std::vector<std::string> tags;
};

CreateRequest parse_create_request(std::string_view body, const ApiOptions& defaults);
ResumeRequest parse_resume_request(std::string_view body);
PauseRequest parse_pause_request(std::string_view body);
ForkRequest parse_fork_request(std::string_view body);
BuildRequest parse_build_request(std::string_view body, const Shape& defaults);
BuildOrder parse_build_order(std::string_view body, const Shape& defaults);
Recipe parse_recipe(std::string_view body);
TagRequest parse_tag_request(std::string_view body, const char* target_field);
std::chrono::seconds parse_timeout_request(std::string_view body);
std::chrono::seconds parse_refresh_request(std::string_view body);
std::string parse_snapshot_request(std::string_view body);  // the name, or nothing
OutboundRules parse_network_request(std::string_view body);
void parse_retention_request(std::string_view body);

}  // namespace tercet::sandbox
