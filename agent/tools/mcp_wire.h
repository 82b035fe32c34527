#pragma once

#include <string>

#include "common/http.h"
#include "common/json.h"
#include "loop/types.h"

// MCP's messages, apart from how they travel.
namespace tercet::agent {

inline constexpr const char* kStatelessMcp = "2026-07-28";
inline constexpr const char* kLatestHandshakeMcp = "2025-11-25";
inline constexpr const char* kIdempotencyKeyField = "tercet/idempotencyKey";

bool is_handshake_version(const Json& version);
Json initialize_parameters();
void add_stateless_envelope(Json& parameters);

Json read_mcp_message(std::string_view text);  // null if it is not JSON

bool is_response_to(const Json& message, const Json& request);
bool is_server_request(const Json& message);
// We declare no capabilities, so only a ping has a result.
Json answer_server_request(const Json& request);
std::string rpc_error_text(const Json& response);

// In base64 if it would not survive as a header's value.
std::string mcp_header_value(const std::string& text);
// Repeats in headers the arguments that the schema marks with x-mcp-header, for gateways to route by.
void add_parameter_headers(const Json& schema, const Json& arguments, HttpHeaders& headers);

ToolResult read_tool_response(const Json& response);

}  // namespace tercet::agent
