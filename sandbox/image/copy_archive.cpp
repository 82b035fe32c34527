#include "image/copy_archive.h"

#include <archive_entry.h>

#include "common/error.h"
#include "image/file_tree.h"
#include "image/text.h"

namespace tercet::sandbox {

std::string clean_relative_path(std::string_view path) {
  if (path.size() > FileTree::kMaxPathBytes) throw Error(Fault::invalid, in_quotes(path) + " is too long for a path");
  std::string clean;
  for (const std::string& name : split_on(path, '/')) {
    if (name == "..") throw Error(Fault::invalid, "the path " + in_quotes(path) + " climbs out with ..");
    if (name != ".") clean.append(clean.empty() ? "" : "/").append(name);
  }
  return clean;
}

void read_copy_archive(const std::filesystem::path& archive, std::uint64_t most_bytes,
                       const std::function<void(const CopiedEntry&, TarReader&)>& take) {
  constexpr std::size_t kMaxCopiedEntries = 1'000'000;
  Decompressor source(archive);
  TarReader tar([&] { return source.next(); });
  std::uint64_t bytes = 0;
  std::size_t count = 0;
  while (archive_entry* header = tar.next_entry()) {
    CopiedEntry entry{clean_relative_path(archive_entry_pathname(header)), archive_entry_mode(header), 0,
                      archive_entry_mtime(header)};
    entry.uid = archive_entry_uid(header);
    entry.gid = archive_entry_gid(header);
    const char* text = archive_entry_symlink(header);
    if (const char* original = archive_entry_hardlink(header)) {
      entry.mode = S_IFREG;
      entry.link = clean_relative_path(original);
    } else if (S_ISLNK(entry.mode) && text != nullptr) {
      entry.link = text;
    } else if (S_ISREG(entry.mode)) {
      entry.size = archive_entry_size(header);
    } else if (!S_ISDIR(entry.mode)) {
      throw Error(Fault::invalid, in_quotes(entry.path) + " is not a file, a folder or a link");
    }
    if (++count > kMaxCopiedEntries) throw Error(Fault::invalid, "the archive has more than 1,000,000 entries");
    bytes += entry.size;
    if (bytes > most_bytes)
      throw Error(Fault::invalid, "the archive's files come to more than " + std::to_string(most_bytes >> 20) + " MiB");
    take(entry, tar);
  }
  if (count == 0) throw Error(Fault::invalid, "the archive is empty");
}

}  // namespace tercet::sandbox
