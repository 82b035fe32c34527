#include "remote/bucket_address.h"

#include <algorithm>
#include <cctype>

#include "common/encoding.h"
#include "common/error.h"
#include "os/environment.h"

namespace tercet::sandbox {
namespace {

bool is_visible_ascii(char letter) { return letter > ' ' && letter < 127; }

bool is_s3_name(std::string_view name) {
  const auto fits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '.' || c == '_'; };
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, fits);
}

// The first that is set. Files of variables are often saved with CRLF.
std::string aws_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    std::string value(trim_space(environment_value(name)));
    if (!std::ranges::all_of(value, is_visible_ascii))
      throw Error(Fault::invalid, std::string(name) + " holds a space or a character that is not ASCII");
    if (!value.empty()) return value;
  }
  return {};
}

struct S3Url {
  std::string scheme;
  std::vector<std::string> parts;  // the host, and then the path
};

// It is not quoted in errors, since a wrong one may hold a secret.
S3Url split_s3_url(std::string_view text, const std::string& what) {
  if (text.find_first_of("@?#") != std::string::npos || !std::ranges::all_of(text, is_visible_ascii))
    throw Error(Fault::invalid, what + " must have no login, query or space. Credentials go in AWS_ACCESS_KEY_ID and " +
                                    "AWS_SECRET_ACCESS_KEY");
  const std::size_t colon = text.find("://");
  if (colon == std::string::npos) return {};
  S3Url url{lower_case(text.substr(0, colon))};
  for (const std::string_view part : split_text(text.substr(colon + 3), '/'))
    if (!part.empty()) url.parts.emplace_back(part);
  return url;
}

bool names_a_web_host(const S3Url& url) {
  return (url.scheme == "http" || url.scheme == "https") && !url.parts.empty();
}

std::string url_of_named_bucket(const std::string& name, const std::string& region) {
  const std::string endpoint = aws_variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  if (endpoint.empty()) {
    const std::string host = "s3." + region + (region.starts_with("cn-") ? ".amazonaws.com.cn" : ".amazonaws.com");
    // Amazon's certificate covers one label.
    return name.find('.') == std::string::npos ? "https://" + name + '.' + host : "https://" + host + '/' + name;
  }
  if (!names_a_web_host(split_s3_url(endpoint, "AWS_ENDPOINT_URL")))
    throw Error(Fault::invalid, "AWS_ENDPOINT_URL must be http://HOST or https://HOST");
  return endpoint.substr(0, endpoint.find_last_not_of('/') + 1) + '/' + name;
}

}  // namespace

BucketAddress::BucketAddress(const std::string& given)
    : region(aws_variable({"AWS_REGION", "AWS_DEFAULT_REGION"})),
      access_key(aws_variable({"AWS_ACCESS_KEY_ID"})),
      secret_key(aws_variable({"AWS_SECRET_ACCESS_KEY"})),
      session_token(aws_variable({"AWS_SESSION_TOKEN"})),
      certificates(environment_value("AWS_CA_BUNDLE")) {
  if (region.empty()) region = "us-east-1";
  if (!is_s3_name(region)) throw Error(Fault::invalid, "AWS_REGION must be a name such as us-east-1");
  if (access_key.empty() != secret_key.empty())
    throw Error(Fault::invalid, "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");

  const S3Url parsed = split_s3_url(trim_space(given), "the S3 URL");
  const std::size_t name_at = parsed.scheme == "s3" ? 0 : 1;
  if ((name_at == 1 && !names_a_web_host(parsed)) || parsed.parts.size() <= name_at)
    throw Error(Fault::invalid, "the S3 URL must be http(s)://HOST/BUCKET[/PREFIX] or s3://BUCKET[/PREFIX]");
  const std::string& name = parsed.parts[name_at];
  if (!is_s3_name(name)) throw Error(Fault::invalid, "an S3 bucket's name has only letters, digits, dots and dashes");
  url = name_at == 0 ? url_of_named_bucket(name, region) : parsed.scheme + "://" + parsed.parts[0] + '/' + name;
  for (std::size_t i = name_at + 1; i < parsed.parts.size(); ++i)
    prefix += (name_at == 0 ? parsed.parts[i] : percent_decode(parsed.parts[i])) + '/';
}

}  // namespace tercet::sandbox
