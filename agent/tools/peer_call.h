#pragma once

#include <functional>
#include <stop_token>
#include <string>

#include "common/fd.h"
#include "link/http_client.h"
#include "loop/types.h"

// What calls to MCP servers, agents and sandboxes have in common.
namespace tercet::agent {

// A POST of `json`, or a GET if that is empty.
HttpCall peer_call(std::string url, HttpHeaders headers, std::string json, Deadline deadline,
                   const std::stop_token& stop);

// Throws for the statuses that mean the same from any peer: a wrong key, too many requests, a server's failure.
void require_served(const HttpReply& reply, const std::string& role);

// Runs what must come before a call. If its link fails, the call itself was certainly not sent.
void before_the_call(const std::function<void()>& step);

// Makes a failed link, or an answer that is too large, into an outcome.
ToolResult outcome_of(const std::function<ToolResult()>& call);

}  // namespace tercet::agent
