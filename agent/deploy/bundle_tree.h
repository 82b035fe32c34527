#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "common/scratch_folder.h"
#include "common/tool.h"

namespace tercet::agent {

// What a bundle will hold. Files are only linked to until the archive is written, so a model is never copied twice.
class BundleTree {
 public:
  // The archive's name, less its suffixes, is the one folder inside it. Fault::conflict if the archive exists.
  BundleTree(const std::filesystem::path& archive, Progress progress);

  // A file, or a folder with all that it holds. `place` is relative to the bundle's folder.
  void add(const std::filesystem::path& source, const std::filesystem::path& place);
  void add_folder(const std::filesystem::path& place);  // an empty one
  void add_text(const std::filesystem::path& place, const std::string& text, unsigned mode = 0644);
  // Puts an ELF program and its libraries in programs/NAME, and returns bin/NAME, which starts it from there.
  std::filesystem::path add_program(const std::filesystem::path& program,
                                    const std::map<std::string, std::filesystem::path>& opened = {});
  // The same for the launcher of a program in another bundle. Nothing if `launcher` is not one.
  std::optional<std::filesystem::path> add_if_packed(const std::filesystem::path& launcher);
  void add_this_program(const std::map<std::string, std::filesystem::path>& opened);
  // `folder`/`name`, or that under a numbered folder if the place is another file's.
  std::filesystem::path free_place(const std::filesystem::path& folder, const std::filesystem::path& source) const;

  // Adds SHA256SUMS. The archive appears only once it is whole.
  void write();

 private:
  void add_file(const std::filesystem::path& source, const std::filesystem::path& place);
  void add_launcher(const std::string& name, const std::string& loader);

  std::filesystem::path archive_;
  Progress progress_;
  ScratchFolder scratch_;
  std::filesystem::path root_;
};

}  // namespace tercet::agent
