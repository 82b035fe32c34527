#include "remote/bucket.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <thread>

#include "common/encoding.h"
#include "common/error.h"
#include "common/fd.h"
#include "common/sha256.h"
#include "remote/transfers.h"
#include "remote/xml.h"

namespace tercet::sandbox {
namespace {

constexpr int kS3Tries = 4;
constexpr std::chrono::milliseconds kS3FirstPause{100};  // and three times as long after each further try
constexpr std::chrono::seconds kS3StallLimit{7};
constexpr std::chrono::seconds kS3Patience{13};  // all stalls together; each is noticed up to a second late
constexpr std::chrono::seconds kS3SingleTryLimit{5};
// S3 takes 5 GiB at once. Parts go side by side, and a failure repeats only one.
constexpr std::uint64_t kS3MostSingleBytes = 32 << 20;
constexpr std::uint64_t kS3PartBytes = 16 << 20;
constexpr std::size_t kS3PartsAtOnce = 4;
constexpr std::uint64_t kS3MostParts = 10'000;
constexpr std::uint64_t kS3BufferedBytes = 8 << 20;  // more than sockets take for a server that does not read

struct FilePart {
  int file = -1;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

std::string sha256_of_part(FilePart part) {
  Sha256 hash;
  std::string block(std::min<std::uint64_t>(part.length, 256 << 10), '\0');
  for (std::uint64_t done = 0; done < part.length; done += block.size()) {
    block.resize(std::min<std::uint64_t>(block.size(), part.length - done));
    read_at(part.file, block, part.offset + done);
    hash.add(block);
  }
  return hash.finish();
}

// In capitals, and sparing exactly what a signature's canonical form spares.
std::string canonical_escape(std::string_view text) {
  if (text.empty()) return {};
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

std::string s3_error_code(const Answer& answer) { return parse_xml(answer.body).field("Code"); }

// Only the code and the message: the rest of a refusal quotes the signed headers, with the session token.
std::string s3_cause(const Answer& answer) {
  if (!answer.failure.empty()) return answer.failure;
  const XmlDocument error = parse_xml(answer.body);
  std::string cause = "status " + std::to_string(answer.status);
  for (const char* name : {"Code", "Message"})
    if (const std::string text = error.field(name); !text.empty()) cause += ", " + text.substr(0, 300);
  if (const auto region = answer.headers.find("x-amz-bucket-region"); region && answer.status == 301)
    cause += " (set AWS_REGION=" + *region + ")";
  return cause;
}

bool s3_may_recover(const Answer& answer) {
  return !answer.failure.empty() || answer.status >= 500 || answer.status == 429 || answer.status == 408 ||
         (answer.status == 400 && s3_error_code(answer) == "RequestTimeout");
}

}  // namespace

struct Bucket::Request {
  std::string method;
  std::optional<std::string> key{};  // without one, it is for the bucket
  std::map<std::string, std::string> query{};
  std::string range{};
  std::string_view body{};
  FilePart source{};                 // is sent instead
  int sink = -1;                     // takes the answer
  std::vector<int> also_expected{};  // statuses beside success that the caller deals with
  bool single_try = false;
  Abandoned abandoned{};
};

// One try of a request.
class Bucket::Attempt {
 public:
  Attempt(Bucket& bucket, const Request& request, Clock::duration stall_limit)
      : bucket_(bucket), request_(request), stall_limit_(stall_limit) {}

  Answer perform(const std::string& payload_hash) {
    const BucketAddress& address = bucket_.address_;
    Transfer transfer{.method = request_.method,
                      .url = bucket_.url_of(request_),
                      .headers = {{"x-amz-content-sha256", payload_hash}},
                      .abandoned = [this] { return should_end(); },
                      .limit = request_.single_try ? kS3SingleTryLimit : std::chrono::seconds(0),
                      .adjust = [this](void* curl) { set_options(curl); }};
    if (!address.session_token.empty()) transfer.headers.add("x-amz-security-token", address.session_token);
    if (!request_.range.empty()) transfer.headers.add("Range", "bytes=" + request_.range);
    if (has_body()) transfer.headers.add("Content-Type", "application/octet-stream");
    if (request_.sink >= 0)
      transfer.on_bytes = [this](std::string_view bytes) {
        write_at(request_.sink, bytes, sunk_);
        sunk_ += bytes.size();
      };

    Answer answer = bucket_.http_.perform(transfer);
    ++bucket_.requests_;
    bucket_.bytes_sent_ += sent_;
    bucket_.bytes_received_ += sunk_ + answer.body.size();
    if (read_failure_) std::rethrow_exception(read_failure_);
    if (!answer.failure.empty() && stalled_for() >= stall_limit_) answer.failure = "it does not answer";
    // An upload that cannot be completed may say so only after its status.
    if (request_.method == "POST" && answer.status == 200 && parse_xml(answer.body).name == "Error")
      answer.status = 500;
    return answer;
  }

  // A server that has taken much is not frozen, and gets a second for each MiB to store it.
  Clock::duration stalled_for() const {
    const std::chrono::seconds storing((sent_ - std::min(sent_, kS3BufferedBytes)) >> 20);
    return std::max(Clock::duration::zero(), Clock::now() - moved_at_ - storing);
  }

 private:
  bool has_body() const { return request_.method == "PUT" || request_.method == "POST"; }
  std::uint64_t body_bytes() const { return request_.body.size() + request_.source.length; }

  void set_options(CURL* curl) {
    curl_ = curl;
    const BucketAddress& address = bucket_.address_;
    curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
    if (!address.certificates.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, address.certificates.c_str());
    if (!address.access_key.empty()) {
      curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, ("aws:amz:" + address.region + ":s3").c_str());
      curl_easy_setopt(curl, CURLOPT_USERNAME, address.access_key.c_str());
      curl_easy_setopt(curl, CURLOPT_PASSWORD, address.secret_key.c_str());
    }
    if (request_.method == "HEAD") curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
    if (!has_body()) return;
    curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(body_bytes()));
    curl_easy_setopt(curl, CURLOPT_READFUNCTION, give_bytes);
    curl_easy_setopt(curl, CURLOPT_READDATA, this);
  }

  static std::size_t give_bytes(char* into, std::size_t /*one*/, std::size_t room, void* context) {
    auto& self = *static_cast<Attempt*>(context);
    const Request& request = self.request_;
    const std::size_t count = std::min<std::uint64_t>(room, self.body_bytes() - self.sent_);
    try {
      if (request.source.file >= 0)
        read_at(request.source.file, {into, count}, request.source.offset + self.sent_);
      else
        request.body.copy(into, count, self.sent_);
    } catch (...) {
      self.read_failure_ = std::current_exception();
      return CURL_READFUNC_ABORT;
    }
    self.sent_ += count;
    return count;
  }

  bool should_end() {
    curl_off_t received = 0;
    curl_easy_getinfo(curl_, CURLINFO_SIZE_DOWNLOAD_T, &received);
    if (std::exchange(moved_, sent_ + received) != sent_ + received) moved_at_ = Clock::now();
    return stalled_for() >= stall_limit_ || (request_.abandoned && request_.abandoned());
  }

  Bucket& bucket_;
  const Request& request_;
  const Clock::duration stall_limit_;
  CURL* curl_ = nullptr;
  std::uint64_t sent_ = 0;
  std::uint64_t sunk_ = 0;
  std::uint64_t moved_ = 0;
  Clock::time_point moved_at_ = Clock::now();
  std::exception_ptr read_failure_;
};

// Before version 8.3, libcurl signs the URL as it stands. So it is written in the canonical form: everything but
// slashes escaped, and the query sorted, with an equals sign after each name.
std::string Bucket::url_of(const Request& request) const {
  std::string url = address_.url;
  if (request.key) {
    const std::string path = address_.prefix + *request.key;
    for (const std::string_view part : split_text(path, '/')) url += '/' + canonical_escape(part);
  } else if (std::ranges::count(url, '/') == 2) {
    url += '/';
  }
  char separator = '?';
  for (const auto& [name, value] : request.query)
    url.append(1, std::exchange(separator, '&')).append(name).append("=").append(canonical_escape(value));
  return url;
}

Answer Bucket::send(const Request& request) {
  // Before version 8, libcurl takes the hash of an upload for that of nothing. TLS protects the bytes well enough.
  std::string payload_hash = "UNSIGNED-PAYLOAD";
  if (request.source.file < 0)
    payload_hash = sha256_hex(request.body);
  else if (!address_.url.starts_with("https"))
    payload_hash = sha256_of_part(request.source);

  Clock::duration patience = kS3Patience;
  std::chrono::milliseconds pause = kS3FirstPause;
  for (int tries = 1;; ++tries, pause *= 3) {
    // A new connection cures a broken one. But sending a file again would only add to a slow server's work.
    Attempt attempt(*this, request,
                    request.source.file >= 0 ? patience : std::min<Clock::duration>(kS3StallLimit, patience));
    Answer answer = attempt.perform(payload_hash);
    const bool expected = answer.status / 100 == 2 || std::ranges::count(request.also_expected, answer.status) > 0;
    // A bucket that has gone, or a proxy whose S3 has, must not pass for a bucket without the object.
    const bool misleads =
        answer.status == 404 && request.key && request.method == "GET" && s3_error_code(answer) != "NoSuchKey";
    if (answer.failure.empty() && expected && !misleads) {
      failing_ = false;
      return answer;
    }

    patience -= attempt.stalled_for() + pause;
    const bool is_abandoned = request.abandoned && request.abandoned();
    if (!s3_may_recover(answer) || request.single_try || tries == kS3Tries || patience <= Clock::duration::zero() ||
        is_abandoned) {
      if (!is_abandoned) failing_ = true;
      throw Error(Fault::unavailable, "S3 at " + address_.url + " failed to " + request.method + ' ' +
                                          request.key.value_or("the bucket") + ": " + s3_cause(answer));
    }
    std::this_thread::sleep_for(pause);
  }
}

void Bucket::prepare(bool may_make) {
  const std::vector<int> refusals{301, 400, 401, 403, 404, 409};
  // A listing, since the answer to HEAD gives no reasons. Without the right to list, S3 hides that a key is missing.
  const auto look = [&] {
    return send({.method = "GET",
                 .query = {{"list-type", "2"}, {"max-keys", "1"}, {"prefix", address_.prefix}},
                 .also_expected = refusals});
  };
  Answer answer = look();
  std::string step = "list the bucket";
  if (answer.status == 404 && may_make) {
    const std::string place = "<CreateBucketConfiguration><LocationConstraint>" + address_.region +
                              "</LocationConstraint></CreateBucketConfiguration>";
    step = "make the bucket";
    answer = send({.method = "PUT",
                   .body = address_.region == "us-east-1" ? std::string_view() : place,
                   .also_expected = refusals});
    if (answer.status == 409) answer = look();  // another member was quicker
  }
  if (answer.status / 100 == 2) return;
  std::string message = "S3 at " + address_.url + " refuses to " + step + ": " + s3_cause(answer);
  if (answer.status == 401 || answer.status == 403)
    message += std::string(message.ends_with('.') ? "" : ".") + (address_.access_key.empty() ? " Set" : " Check") +
               " AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
  throw Error(Fault::invalid, message);
}

void Bucket::put(const std::string& key, std::string_view bytes) { send({.method = "PUT", .key = key, .body = bytes}); }

void Bucket::put_file(const std::string& key, int file) {
  const std::uint64_t size = file_size(file);
  if (size > kS3MostSingleBytes)
    put_in_parts(key, file, size);
  else
    send({.method = "PUT", .key = key, .source = {file, 0, size}});
}

void Bucket::put_in_parts(const std::string& key, int file, std::uint64_t size) {
  const std::string upload =
      parse_xml(send({.method = "POST", .key = key, .query = {{"uploads", ""}}}).body).field("UploadId");
  if (upload.empty()) throw Error(Fault::unavailable, "S3 at " + address_.url + " began no upload of " + key);
  const std::uint64_t part_bytes = std::max(kS3PartBytes, size / kS3MostParts + 1);
  std::vector<std::string> parts((size + part_bytes - 1) / part_bytes);
  try {
    const auto put_part = [&](std::size_t i) {
      const std::string number = std::to_string(i + 1);
      const Answer answer = send({.method = "PUT",
                                  .key = key,
                                  .query = {{"partNumber", number}, {"uploadId", upload}},
                                  .source = {file, i * part_bytes, std::min(part_bytes, size - i * part_bytes)}});
      parts[i] = "<Part><PartNumber>" + number + "</PartNumber><ETag>" + answer.headers.get("ETag") + "</ETag></Part>";
    };
    transfer_in_parallel(parts.size(), put_part, kS3PartsAtOnce);
    std::string list = "<CompleteMultipartUpload>";
    for (const std::string& part : parts) list += part;
    list += "</CompleteMultipartUpload>";
    // If a first try's answer was lost, the second finds no upload.
    const Answer answer =
        send({.method = "POST", .key = key, .query = {{"uploadId", upload}}, .body = list, .also_expected = {404}});
    if (answer.status == 404 ? !has(key) : parse_xml(answer.body).name != "CompleteMultipartUploadResult")
      throw Error(Fault::unavailable, "S3 at " + address_.url + " did not complete " + key + ": " + s3_cause(answer));
  } catch (const Error&) {
    // Parts are paid for until they are removed. The first failure is the one to report.
    const Request abort{.method = "DELETE", .key = key, .query = {{"uploadId", upload}}};
    Attempt(*this, abort, std::chrono::seconds(1)).perform(sha256_hex(""));
    throw;
  }
}

std::optional<std::string> Bucket::get(const std::string& key) {
  Answer answer = send({.method = "GET", .key = key, .also_expected = {404}});
  if (answer.status == 404) return std::nullopt;
  return std::move(answer.body);
}

bool Bucket::get_file(const std::string& key, int file) {
  checked(ftruncate(file, 0), "empty a file");
  return send({.method = "GET", .key = key, .sink = file, .also_expected = {404}}).status != 404;
}

std::optional<std::string> Bucket::get_part(const std::string& key, const std::string& range,
                                            const Abandoned& abandoned) {
  Answer answer =
      send({.method = "GET", .key = key, .range = range, .also_expected = {404, 416}, .abandoned = abandoned});
  if (answer.status == 404) return std::nullopt;
  if (answer.status == 416) return "";
  if (answer.status != 206 && !answer.body.empty() && !range.starts_with('-') && !range.starts_with("0-"))
    throw Error(Fault::unavailable, "S3 at " + address_.url + " ignores the range of a request");
  return std::move(answer.body);
}

std::optional<std::string> Bucket::get_range(const std::string& key, std::uint64_t offset, std::uint64_t length,
                                             const Abandoned& abandoned) {
  const std::uint64_t last = offset + std::max<std::uint64_t>(length, 1) - 1;
  std::optional<std::string> bytes = get_part(key, std::to_string(offset) + '-' + std::to_string(last), abandoned);
  if (bytes && bytes->size() > length) bytes->resize(length);
  return bytes;
}

std::optional<std::string> Bucket::get_end(const std::string& key, std::uint64_t length) {
  std::optional<std::string> bytes = get_part(key, '-' + std::to_string(length), {});
  if (bytes && bytes->size() > length) bytes->erase(0, bytes->size() - length);
  return bytes;
}

bool Bucket::has(const std::string& key) {
  return send({.method = "HEAD", .key = key, .also_expected = {404}}).status != 404;
}

void Bucket::remove(const std::string& key) {
  send({.method = "DELETE", .key = key, .also_expected = {404}, .single_try = true});
}

void Bucket::list(const std::string& prefix, const std::function<void(const Object&)>& visit) {
  const auto unreadable = [&] {
    return Error(Fault::unavailable, "S3 at " + address_.url + " sent a listing that cannot be read");
  };
  Request request{.method = "GET", .query = {{"list-type", "2"}, {"prefix", address_.prefix + prefix}}};
  for (;;) {
    const XmlDocument page = parse_xml(send(request).body);
    if (page.name != "ListBucketResult") throw unreadable();
    for (const XmlRecord& entry : page.records) {
      if (entry.name != "Contents") continue;
      const std::string key = entry.field("Key");
      const auto size = parse_integer<std::uint64_t>(entry.field("Size"));
      const auto modified = parse_rfc3339(entry.field("LastModified"));
      if (!size || !modified || !key.starts_with(address_.prefix)) throw unreadable();
      visit({key.substr(address_.prefix.size()), *size, *modified});
    }
    if (page.field("IsTruncated") != "true") return;
    const std::string next = page.field("NextContinuationToken");
    if (next.empty() || std::exchange(request.query["continuation-token"], next) == next) throw unreadable();
  }
}

}  // namespace tercet::sandbox
