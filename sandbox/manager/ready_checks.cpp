#include "manager/ready_checks.h"

#include <array>
#include <optional>
#include <string>

#include "common/error.h"
#include "common/text.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::seconds kReadyCheckLimit{10};

std::optional<std::string_view> text_between(std::string_view text, std::string_view start, std::string_view end) {
  if (!text.starts_with(start) || !text.substr(start.size()).ends_with(end)) return std::nullopt;
  return text.substr(start.size(), text.size() - start.size() - end.size());
}

bool url_answers(GuestLink& link, std::string_view url, std::string_view status) {
  url = text_between(url, "'", "'").value_or(url);
  url = text_between(url, "http://", "").value_or(url);
  const std::string authority(url.substr(0, url.find_first_of("/?")));
  const std::string host = authority.substr(0, authority.find(':'));
  const auto port = parse_integer<std::uint16_t>(host == authority ? "80" : authority.substr(host.size() + 1));
  if (!port || (host != "localhost" && host != "127.0.0.1" && host != "0.0.0.0") ||
      url.find_first_of(" '\r\n") != std::string_view::npos)
    return false;
  std::string target(url.substr(authority.size()));
  if (!target.starts_with('/')) target.insert(0, "/");

  const Deadline deadline = Clock::now() + kReadyCheckLimit;
  const auto stream = link.dial(*port, deadline);
  stream->write("GET " + target + " HTTP/1.1\r\nHost: " + authority + "\r\nConnection: close\r\n\r\n", deadline);
  std::array<char, 12> head{};  // HTTP/1.1 200
  for (std::span<char> rest = head; !rest.empty();) {
    const std::size_t count = stream->read(rest, deadline).value_or(0);
    if (count == 0) return false;
    rest = rest.subspan(count);
  }
  return status.size() == 3 && std::string_view(head.data(), head.size()).ends_with(status);
}

}  // namespace

bool is_ready_by_own_check(GuestLink& link, std::string_view command) try {
  if (const auto number = text_between(command, "[ -n \"$(ss -Htuln sport = :", ")\" ]")) {
    const auto port = parse_integer<std::uint16_t>(*number);
    return port && link.dial(*port, Clock::now() + kReadyCheckLimit);
  }
  constexpr std::string_view kFilter = " | grep -q \"";
  const std::string_view rest = text_between(command, R"(curl -s -o /dev/null -w "%{http_code}" )", "\"").value_or("");
  const std::size_t at = rest.find(kFilter);
  return at != std::string_view::npos && url_answers(link, rest.substr(0, at), rest.substr(at + kFilter.size()));
} catch (const Error&) {
  return false;
}

}  // namespace tercet::sandbox
