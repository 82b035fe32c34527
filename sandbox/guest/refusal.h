#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "protocol/messages.h"

namespace tercet::sandbox::agent {

// Throws "cannot STEP 'SUBJECT': <errno's text>", as the problem that errno stands for.
[[noreturn]] void refuse_errno(std::string_view step, std::string_view subject);

wire::Failure to_failure(const std::exception& error);

void report_on_console(std::string_view message);

// For a step that the guest can do without.
template <class Step>
void try_or_report(Step step) {
  try {
    step();
  } catch (const Error& error) {
    report_on_console(error.what());
  }
}

}  // namespace tercet::sandbox::agent
