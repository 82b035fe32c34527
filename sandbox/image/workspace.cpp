#include "image/workspace.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/error.h"
#include "common/sha256.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;
namespace {

// Fails if the folder is held and `operation` does not wait, or if its last holder has removed it.
Fd lock_folder(const fs::path& folder, int operation) {
  Fd lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock && errno == ENOENT) return {};
  if (!lock || (flock(lock.get(), operation) < 0 && errno != EWOULDBLOCK && errno != EINTR))
    throw_errno("lock " + folder.string());
  struct stat held{};
  struct stat named{};
  const bool current = flock(lock.get(), LOCK_EX | LOCK_NB) == 0 && fstat(lock.get(), &held) == 0 &&
                       stat(folder.c_str(), &named) == 0 && held.st_ino == named.st_ino;
  return current ? std::move(lock) : Fd();
}

void remove_abandoned_workspaces(const fs::path& parent) {
  std::error_code ignored;
  for (const fs::path& folder : fs::directory_iterator(parent))
    if (access(folder.c_str(), R_OK) == 0 && fs::is_directory(folder, ignored))
      if (const Fd lock = lock_folder(folder, LOCK_EX | LOCK_NB)) fs::remove_all(folder, ignored);
}

void sync_file(const fs::path& path) {
  if (fsync(open_file(path, O_RDONLY).get()) < 0) throw_errno("write " + path.string());
}

}  // namespace

Workspace::Workspace(const fs::path& cache, const std::string& job, const Progress& progress)
    : folder_(fs::absolute(cache) / "work" / sha256_hex(job).substr(0, 32)) {
  fs::create_directories(folder_.parent_path());
  remove_abandoned_workspaces(folder_.parent_path());
  for (bool first = true; !lock_; first = false) {
    if (mkdir(folder_.c_str(), 0700) < 0) {
      if (errno != EEXIST) throw_errno("create " + folder_.string());
      if (first) report(progress, "Waiting for another request that is preparing " + job);
    }
    lock_ = lock_folder(folder_, LOCK_EX);
  }
  for (const auto& leftover : fs::directory_iterator(folder_)) fs::remove_all(leftover);
}

Workspace::~Workspace() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

void publish(const fs::path& draft, const fs::path& place) {
  if (fs::is_directory(draft))
    for (const auto& entry : fs::recursive_directory_iterator(draft)) sync_file(entry);
  sync_file(draft);
  fs::create_directories(place.parent_path());
  if (rename(draft.c_str(), place.c_str()) < 0) throw_errno("create " + place.string());
  sync_folder(place.parent_path());
}

std::string file_stamp(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) < 0) throw_errno("read " + file.string());
  return fs::canonical(file).string() + " " + std::to_string(status.st_ino) + " " + std::to_string(status.st_size) +
         " " + std::to_string(status.st_ctim.tv_sec) + "." + std::to_string(status.st_ctim.tv_nsec);
}

Error as_error(const fs::filesystem_error& error) {
  const int code = error.code().value();
  return {code == ENOSPC || code == EDQUOT ? Fault::no_space : Fault::internal, error.what()};
}

}  // namespace tercet::sandbox
