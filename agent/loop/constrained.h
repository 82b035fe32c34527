#pragma once

#include "loop/types.h"

// Tool calls for a model whose template has none: the tools are described in the prompt, and a schema makes the server
// write either {"tool": ..., "arguments": ...} or {"answer": ...}.
namespace tercet::agent {

ModelRequest constrained_request(const ModelRequest& request, bool must_call);
ModelReply unconstrained_reply(ModelReply reply);

}  // namespace tercet::agent
