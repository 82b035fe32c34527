#pragma once

#include <string>

namespace tercet::sandbox {

// Where a bucket is and how to sign for it, from its URL and the AWS_* variables.
struct BucketAddress {
  // http(s)://HOST/BUCKET[/PREFIX], or s3://BUCKET[/PREFIX]. Anything else is Fault::invalid.
  explicit BucketAddress(const std::string& given);

  std::string url;     // of the bucket itself, without a final slash
  std::string prefix;  // of every key: empty, or with a final slash
  std::string region;
  std::string access_key;  // empty: anonymous
  std::string secret_key;
  std::string session_token;
  std::string certificates;  // a file of authorities, in place of the system's
};

}  // namespace tercet::sandbox
