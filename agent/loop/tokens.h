#pragma once

#include <cstdint>
#include <string_view>

#include "loop/types.h"

// The model's tokenizer is behind its server, so sizes are estimates, made to err on the high side.
namespace tercet::agent {

inline constexpr std::int64_t kTokensPerMessage = 8;

std::int64_t estimate_tokens(std::string_view text);
std::int64_t estimate_tokens(const Message& message);
std::int64_t estimate_tokens(const ToolDescription& tool);
std::int64_t estimate_tokens(const ModelRequest& request);

// The longest start and end of a text that fit. Neither splits a character.
std::string_view head_within(std::string_view text, std::int64_t tokens);
std::string_view tail_within(std::string_view text, std::int64_t tokens);

}  // namespace tercet::agent
