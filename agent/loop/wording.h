#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tercet::agent {

std::string joined(const std::vector<std::string>& items, std::string_view separator = ", ");

// The greatest offset up to `at` that does not split a UTF-8 character.
std::size_t character_start(std::string_view text, std::size_t at);

// One short line, with no control characters that a terminal would act on.
std::string one_line(std::string_view text, std::size_t max_bytes = 160);

// In quotes, unless a shell would take it as it is.
std::string shell_word(std::string_view text);

}  // namespace tercet::agent
