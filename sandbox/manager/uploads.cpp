#include "manager/uploads.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>

#include "common/error.h"
#include "common/scratch_folder.h"
#include "image/copy_archive.h"
#include "image/recipe.h"

namespace tercet::sandbox {

Uploads::Uploads(std::filesystem::path folder, std::filesystem::path scratch, std::shared_ptr<Bucket> bucket)
    : folder_(std::move(folder)), scratch_(std::move(scratch)), bucket_(std::move(bucket)) {}

std::filesystem::path Uploads::path_of(const std::string& hash) const {
  if (!is_files_hash(hash)) throw Error(Fault::invalid, "the files' hash must be 64 lower-case hex digits");
  return folder_ / hash;
}

bool Uploads::has(const std::string& hash) const {
  return bucket_ ? bucket_->has(kUploadsInBucket + path_of(hash).filename().string()) : find(hash).has_value();
}

std::optional<std::filesystem::path> Uploads::find(const std::string& hash) const {
  std::filesystem::path path = path_of(hash);
  if (bucket_) {
    const ScratchFolder scratch(scratch_);
    const std::filesystem::path draft = scratch.path / "upload";
    if (!bucket_->get_file(kUploadsInBucket + hash, open_file(draft, O_RDWR | O_CREAT).get())) return std::nullopt;
    make_folder(folder_);
    checked(rename(draft.c_str(), path.c_str()), "store an upload");
  }
  if (utimensat(AT_FDCWD, path.c_str(), nullptr, 0) < 0) return std::nullopt;
  return path;
}

void Uploads::add(const std::string& hash, const std::function<std::size_t(std::span<char>)>& read) const {
  const std::filesystem::path path = path_of(hash);
  const ScratchFolder scratch(scratch_);
  const std::filesystem::path draft = scratch.path / "upload";
  const Fd file = open_file(draft, O_RDWR | O_CREAT);
  std::string block(std::size_t{256} << 10, '\0');
  std::uint64_t total = 0;
  for (std::size_t count = read(block); count > 0; count = read(block)) {
    total += count;
    if (total > kMaxUploadBytes) throw Error(Fault::invalid, "the archive is larger than 32 GiB");
    write_all(file.get(), {block.data(), count});
  }
  read_copy_archive(draft, kMaxUploadBytes, [](const CopiedEntry&, TarReader&) {});
  if (bucket_) {
    bucket_->put_file(kUploadsInBucket + hash, file.get());
    return;
  }
  checked(fsync(file.get()), "write an upload");
  make_folder(folder_);
  checked(rename(draft.c_str(), path.c_str()), "store an upload");
}

void Uploads::remove_unused(std::chrono::hours age, std::uint64_t most_bytes) const {
  if (bucket_) most_bytes = 0;  // these are only copies, for the step that is running
  using FileTime = std::filesystem::file_time_type;
  std::error_code gone;
  std::multimap<FileTime, std::filesystem::path, std::greater<>> newest_first;
  for (const auto& file : std::filesystem::directory_iterator(folder_, gone)) {
    const FileTime used = file.last_write_time(gone);
    if (!gone && is_files_hash(file.path().filename().string())) newest_first.emplace(used, file.path());
  }
  std::uint64_t bytes = 0;
  for (const auto& [used, path] : newest_first) {
    const std::uint64_t size = std::filesystem::file_size(path, gone);
    if (gone) continue;
    bytes += size;
    if (FileTime::clock::now() - used > (bytes > most_bytes ? std::chrono::hours(1) : age))
      std::filesystem::remove(path, gone);
  }
}

}  // namespace tercet::sandbox
