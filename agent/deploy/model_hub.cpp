#include "deploy/model_hub.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>

#include "common/encoding.h"
#include "memory/file_digest.h"

namespace tercet::agent {
namespace {

std::string variable_or(const char* name, const char* otherwise) {
  const char* value = secure_getenv(name);
  return std::string(trim_space(value != nullptr && *value != '\0' ? value : otherwise));
}

std::string encode_path(const std::string& path) {
  std::string encoded;
  for (const char letter : path)
    encoded += letter == '/' || letter == '.' ? std::string(1, letter) : percent_encode({&letter, 1});
  return encoded;
}

// Git keeps a large file as a few lines that give its checksum and size.
std::string pointer_field(const std::string& pointer, std::string_view label) {
  for (const std::string_view line : split_text(pointer, '\n'))
    if (line.starts_with(label)) return std::string(line.substr(label.size()));
  return "";
}

}  // namespace

// A hub hands files to hosts of its choosing, and this runs before there is a deployment with a boundary.
ModelHub::ModelHub(Progress progress)
    : progress_(std::move(progress)),
      endpoint_(variable_or("HF_ENDPOINT", "https://huggingface.co")),
      http_({.boundary = Boundary({"*"}), .ca_file = variable_or("SSL_CERT_FILE", "")}, "the model hub") {
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
}

HttpCall ModelHub::call_for(const std::string& repository, const char* form, const std::string& file) const {
  HttpCall call{.url = endpoint_ + encode_path("/" + repository + "/" + form + "/main/" + file), .repeatable = true};
  if (const std::string token = variable_or("HF_TOKEN", ""); !token.empty())
    call.headers.add("Authorization", "Bearer " + token);
  return call;
}

bool ModelHub::has(const std::string& repository, const std::string& file) {
  const int status = http_.send(call_for(repository, "resolve", file)).status;
  if (status >= 500 || status == 429)
    throw Error(Fault::unavailable, "the model hub answered " + std::to_string(status) + " for " + repository);
  return status == 200;
}

void ModelHub::download(const std::string& repository, const std::string& file, const std::filesystem::path& target) {
  if (std::filesystem::exists(target)) return;
  make_folder(target.parent_path(), 0755);
  const HttpReply stored = http_.send(call_for(repository, "raw", file));
  if (stored.ok() && !stored.body.starts_with("version https://git-lfs")) {
    replace_file(target, stored.body, 0644);
    return;
  }

  const Expected expected{pointer_field(stored.body, "oid sha256:"),
                          parse_integer<std::uint64_t>(pointer_field(stored.body, "size ")).value_or(0)};
  progress_("downloading " + repository + "/" + file +
            (expected.sha256.empty() ? ", for which the hub gives no checksum"
                                     : " (" + std::to_string(expected.size / 1'000'000) + " MB)"));
  const std::filesystem::path draft = target.string() + ".part";
  receive(call_for(repository, "resolve", file), expected, draft);
  if (!expected.sha256.empty() && file_digest(draft) != expected.sha256) {
    std::filesystem::remove(draft);
    throw Error(Fault::corrupt, repository + "/" + file + " does not match the hub's checksum. Try again.");
  }
  std::filesystem::rename(draft, target);
  sync_folder(target.parent_path());
}

void ModelHub::receive(HttpCall call, const Expected& expected, const std::filesystem::path& draft) {
  const Fd out = open_file(draft, O_WRONLY | O_CREAT, 0644);
  if (flock(out.get(), LOCK_EX | LOCK_NB) != 0)
    throw Error(Fault::conflict, "another process is downloading " + draft.string());
  // Without a checksum, nothing would show that two parts belong to one file.
  std::uint64_t offset = expected.sha256.empty() ? 0 : file_size(out.get());
  Deadline heard = Clock::now();
  call.timeout = std::chrono::hours(48);
  call.max_reply_bytes = expected.sha256.empty() ? std::size_t{1} << 40 : expected.size + (1 << 20);
  call.cancelled = [&] { return Clock::now() > heard + std::chrono::minutes(5); };
  const auto tenths = [&] { return expected.size == 0 ? 0 : offset * 10 / expected.size; };
  const auto write = [&](std::string_view bytes) {
    const std::uint64_t before = tenths();
    write_at(out.get(), bytes, offset);
    offset += bytes.size();
    heard = Clock::now();
    if (tenths() != before && expected.size > 200'000'000) progress_("  " + std::to_string(tenths() * 10) + "%");
    return true;
  };

  if (offset > 0 && offset < expected.size) {
    HttpCall rest = call;
    rest.headers.add("Range", "bytes=" + std::to_string(offset) + "-");
    // A server that ignores ranges sends the start again, which must not be appended.
    if (http_.stream(rest, [](std::string_view) { return false; }).status == 206) http_.stream(rest, write);
  }
  if (offset == 0 || offset != expected.size) {
    offset = 0;
    checked(ftruncate(out.get(), 0), "empty a download");
    if (const HttpReply reply = http_.stream(call, write); !reply.ok()) {
      std::filesystem::remove(draft);
      throw Error(reply.status >= 500 || reply.status == 429 ? Fault::unavailable : Fault::not_found,
                  "the model hub answered " + std::to_string(reply.status) + " for " + call.url +
                      ". Check the name, set HF_TOKEN for a gated model, or fetch it yourself and give its path.");
    }
  }
  checked(fsync(out.get()), "write a download to disk");
}

}  // namespace tercet::agent
