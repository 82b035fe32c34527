#include "tools/mcp_wire.h"

#include <algorithm>

#include "common/encoding.h"
#include "common/lax_json.h"
#include "tools/json_fields.h"

namespace tercet::agent {
namespace {

Json client_info() { return {{"name", "tercet-agent"}, {"version", TERCET_VERSION}}; }

std::string content_text(const Json& block) {
  const std::string type = text_of(block, "type");
  const Json& resource = type == "resource" ? field_of(block, "resource") : block;
  if (resource.contains("text")) return text_of(resource, "text");
  std::string note = '[' + type;
  for (const char* field : {"name", "uri", "mimeType"})
    if (resource.contains(field)) note += ' ' + text_of(resource, field);
  return note + (type == "resource_link" ? "]" : ", not shown]");
}

// The SDKs answer so for a handler that they broke off, or that a gateway stopped waiting for.
bool reports_interruption(const Json& error) {
  const std::string message = lower_case(text_of(error, "message"));
  const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  return (field_of(error, "code") == -32000 && (says("connection closed") || says("shutting down"))) ||
         (field_of(error, "code") == -32001 && says("timed out"));
}

}  // namespace

Json read_mcp_message(std::string_view text) { return lax_json_or_null(text, kMaxPeerJsonDepth); }

bool is_handshake_version(const Json& version) {
  return version == kLatestHandshakeMcp || version == "2025-06-18" || version == "2025-03-26" ||
         version == "2024-11-05";
}

Json initialize_parameters() {
  return {{"protocolVersion", kLatestHandshakeMcp}, {"capabilities", Json::object()}, {"clientInfo", client_info()}};
}

void add_stateless_envelope(Json& parameters) {
  Json& envelope = parameters["_meta"];
  envelope["io.modelcontextprotocol/protocolVersion"] = kStatelessMcp;
  envelope["io.modelcontextprotocol/clientCapabilities"] = Json::object();
  envelope["io.modelcontextprotocol/clientInfo"] = client_info();
}

bool is_response_to(const Json& message, const Json& request) {
  return (message.contains("result") || message.contains("error")) && request.contains("id") &&
         field_of(message, "id") == request["id"];
}

bool is_server_request(const Json& message) { return message.contains("method") && message.contains("id"); }

Json answer_server_request(const Json& request) {
  Json response = {{"jsonrpc", "2.0"}, {"id", request["id"]}};
  if (request["method"] == "ping")
    response["result"] = Json::object();
  else
    response["error"] = {{"code", -32601}, {"message", "this client runs unattended, and answers only ping"}};
  return response;
}

std::string rpc_error_text(const Json& response) {
  const Json& error = field_of(response, "error");
  const Json& code = field_of(error, "code");
  return text_of(error, "message") + (code.is_null() ? "" : " (error " + dump_json(code) + ')');
}

std::string mcp_header_value(const std::string& text) {
  const bool plain = std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; }) &&
                     trim_space(text) == text && !text.starts_with("=?base64?");
  return plain ? text : "=?base64?" + base64_encode(text) + "?=";
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the arguments, which are bounded
void add_parameter_headers(const Json& schema, const Json& arguments, HttpHeaders& headers) {
  for (const auto& [name, property] : members_of(schema, "properties")) {
    const Json& value = field_of(arguments, name);
    const std::string header = text_of(property, "x-mcp-header");
    if (value.is_object())
      add_parameter_headers(property, value, headers);
    else if (!header.empty() && !value.is_null() && !value.is_array())
      headers.set("Mcp-Param-" + header, mcp_header_value(value.is_string() ? text_of(arguments, name) : value.dump()));
  }
}

ToolResult read_tool_response(const Json& response) {
  if (const Json& error = field_of(response, "error"); !error.is_null())
    return {reports_interruption(error) ? Outcome::in_doubt : Outcome::failed, rpc_error_text(response)};
  const Json& result = field_of(response, "result");
  if (!result.is_object()) return {Outcome::in_doubt, "the server's answer is not a tool's result"};
  if (text_of(result, "resultType") == "input_required")
    return {Outcome::failed, "the tool asked for more input before it would finish, and nobody is here to give it"};
  std::string text;
  for (const Json& block : list_of(result, "content")) add_line(text, content_text(block));
  const bool has_words = std::ranges::any_of(list_of(result, "content"),
                                             [](const Json& block) { return !text_of(block, "text").empty(); });
  if (const Json& structured = field_of(result, "structuredContent"); !has_words && !structured.is_null())
    add_line(text, dump_json(structured));
  return {field_of(result, "isError") == true ? Outcome::failed : Outcome::done, text};
}

}  // namespace tercet::agent
