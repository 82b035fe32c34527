#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "snapshot/layer_store.h"
#include "snapshot/snapshot.h"
#include "vm/firecracker/served_file.h"

namespace tercet::sandbox {

// The memory of one snapshot as a file, which its machines map privately. So they share what they do not write.
struct OriginFile {
  Fd description;  // from which another server can serve the same bytes
  ServedFile file;
};

// Thread-safe. A file lasts as long as a machine has it.
class OriginFiles {
 public:
  explicit OriginFiles(LayerStore& store) : store_(store) {}

  std::shared_ptr<OriginFile> open(const Snapshot& snapshot);
  std::shared_ptr<OriginFile> adopt(Fd description, ServedFile::Connection connection);

 private:
  std::shared_ptr<OriginFile> shared(const std::string& key, const std::function<OriginFile*()>& make);

  LayerStore& store_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<OriginFile>> files_;
};

// The file to which Firecracker writes a snapshot's memory. Its pages go straight to a draft layer.
class ChangesFile {
 public:
  explicit ChangesFile(std::uint64_t size, std::optional<ServedFile::Connection> adopted = std::nullopt);

  const ServedFile& file() const { return file_; }

  // Lays what is written while `save` runs over `base`. With `sift`, pages that equal the base are left out.
  ExtentMap collect(ExtentMap base, std::shared_ptr<Layer> draft, bool sift, const std::function<void()>& save);

 private:
  struct Collection {
    ExtentMap contents;
    std::shared_ptr<Layer> draft;
    bool sift = false;
    std::exception_ptr failure{};

    void add(std::string_view bytes, std::uint64_t start);
  };

  void write(std::string_view bytes, std::uint64_t start);

  std::uint64_t size_;
  std::mutex mutex_;
  Collection* collection_ = nullptr;
  ServedFile file_;
};

}  // namespace tercet::sandbox
