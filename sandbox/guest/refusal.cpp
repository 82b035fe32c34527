#include "guest/refusal.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace tercet::sandbox::agent {

void refuse_errno(std::string_view step, std::string_view subject) {
  const int code = errno;
  wire::Problem problem = wire::Problem::other;
  if (code == ENOENT || code == ENOTDIR) problem = wire::Problem::not_found;
  if (code == ENOSPC || code == EDQUOT) problem = wire::Problem::no_space;
  if (code == EISDIR || code == ENAMETOOLONG || code == EINVAL) problem = wire::Problem::invalid;
  if (code == ELOOP) problem = wire::Problem::state;
  throw wire::Refusal(problem, "cannot " + std::string(step) + " '" + std::string(subject) +
                                   "': " + std::generic_category().message(code));
}

wire::Failure to_failure(const std::exception& error) {
  const auto* refusal = dynamic_cast<const wire::Refusal*>(&error);
  return {refusal == nullptr ? wire::Problem::other : refusal->problem(),
          std::string(std::string_view(error.what()).substr(0, 8192))};
}

void report_on_console(std::string_view message) {
  const std::string line = "tercet: " + std::string(message) + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace tercet::sandbox::agent
