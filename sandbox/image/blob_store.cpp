#include "image/blob_store.h"

#include <fcntl.h>

#include <algorithm>

#include "common/error.h"
#include "common/sha256.h"
#include "image/reference.h"
#include "image/text.h"
#include "image/workspace.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;

std::string digest_of_file(const fs::path& path) {
  const Fd file = open_file(path, O_RDONLY);
  const std::uint64_t size = file_size(file.get());
  Sha256 hash;
  std::string block;
  for (std::uint64_t offset = 0; offset < size; offset += block.size()) {
    block.resize(std::min<std::uint64_t>(size - offset, 1 << 20));
    read_at(file.get(), block, offset);
    hash.add(block);
  }
  return "sha256:" + hash.finish();
}

BlobStore::BlobStore(const fs::path& cache) : folder_(fs::absolute(cache) / "images-v1") {
  if (fs::create_directories(folder_)) fs::permissions(folder_, fs::perms::owner_all);  // images may be private
  fs::create_directories(blobs_folder() / "sha256");
  fs::create_directories(folder_ / "names");
}

fs::path BlobStore::path(const std::string& digest) const {
  if (!is_digest(digest)) throw Error(Fault::invalid, in_quotes(digest) + " is not a SHA-256 digest");
  return blobs_folder() / "sha256" / digest.substr(digest.find(':') + 1);
}

std::string BlobStore::add(const fs::path& file, const std::string& expected) const {
  std::string digest = digest_of_file(file);
  if (!expected.empty() && digest != expected)
    throw Error(Fault::invalid, "the blob " + expected + " is damaged: its contents have the digest " + digest);
  if (has(digest)) return digest;
  const fs::path second_name = file.string() + ".blob";  // the caller may need the file again
  fs::create_hard_link(file, second_name);
  publish(second_name, path(digest));
  return digest;
}

void BlobStore::verify(const std::string& digest) const {
  if (digest_of_file(path(digest)) == digest) return;
  fs::remove(path(digest));
  throw Error(Fault::corrupt, "the cached blob " + digest + " was damaged, and has been removed; try again");
}

fs::path BlobStore::record_path(const std::string& name) const { return folder_ / "names" / sha256_hex(name); }

// A record is the configuration's digest and then the layers', one a line.
void BlobStore::remember(const std::string& name, const Manifest& manifest) const {
  std::string record = manifest.config + "\n";
  for (const std::string& layer : manifest.layers) record += layer + "\n";
  const fs::path file = record_path(name);
  if (!fs::exists(file) || read_file(file) != record) replace_file(file, record);
}

std::optional<Manifest> BlobStore::recall(const std::string& name) const {
  if (!fs::exists(record_path(name))) return std::nullopt;
  const std::vector<std::string> digests = split_on(read_file(record_path(name)), '\n');
  const auto present = [&](const std::string& digest) { return is_digest(digest) && has(digest); };
  if (digests.empty() || !std::ranges::all_of(digests, present)) return std::nullopt;
  return Manifest{digests.front(), {digests.begin() + 1, digests.end()}};
}

}  // namespace tercet::sandbox
