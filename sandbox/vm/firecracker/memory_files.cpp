#include "vm/firecracker/memory_files.h"

#include <sys/stat.h>

#include <sstream>

#include "common/sha256.h"

namespace tercet::sandbox {
namespace {

// The size, and then a line for each extent: start, length, offset and the layer's name.
std::string describe_memory(const Snapshot& snapshot) {
  std::string text = std::to_string(snapshot.shape.memory_mib * kMiB) + '\n';
  for (const Extent& extent : snapshot.memory.extents()) {
    if (!extent.layer->sealed()) throw Error(Fault::internal, "a snapshot must be stored before it is restored");
    for (const std::uint64_t number : {extent.start, extent.length, extent.offset})
      text += std::to_string(number) + ' ';
    text += extent.layer->name() + '\n';
  }
  return text;
}

ServedFile::Contents origin_contents(std::uint64_t size, ExtentMap memory) {
  return {.size = size,
          .read =
              [memory = std::move(memory)](std::span<char> into, std::uint64_t start, const std::stop_token& stop) {
                read_extents(memory.slice({start, into.size()}), into, start, stop);
              },
          .patient = true};
}

}  // namespace

std::shared_ptr<OriginFile> OriginFiles::shared(const std::string& key, const std::function<OriginFile*()>& make) {
  const std::scoped_lock lock(mutex_);
  if (std::shared_ptr<OriginFile> known = files_[key].lock()) return known;
  std::erase_if(files_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<OriginFile> made(make());
  files_[key] = made;
  return made;
}

std::shared_ptr<OriginFile> OriginFiles::open(const Snapshot& snapshot) {
  const std::uint64_t size = snapshot.shape.memory_mib * kMiB;
  const std::vector<Extent> extents = snapshot.memory.extents();
  if (!extents.empty() && extents.back().end() > size)
    throw Error(Fault::corrupt, "a snapshot has more memory than its machine");
  verify_extents(extents);  // damage must fail the restore, since a page fault has no way to fail but a crash
  const std::string description = describe_memory(snapshot);
  return shared(sha256_hex(description), [&] {
    return new OriginFile{memory_file("origin", description), ServedFile(origin_contents(size, snapshot.memory))};
  });
}

std::shared_ptr<OriginFile> OriginFiles::adopt(Fd description, ServedFile::Connection connection) {
  struct stat status{};
  checked(fstat(description.get(), &status), "examine the description of a guest's memory");
  return shared("adopted " + std::to_string(status.st_ino), [&] {
    std::string text(status.st_size, '\0');
    read_at(description.get(), text, 0);
    std::istringstream fields(text);
    std::uint64_t size = 0;
    fields >> size;
    ExtentMap memory;
    Extent extent;
    for (std::string name; fields >> extent.start >> extent.length >> extent.offset >> name;) {
      extent.layer = store_.open(name);
      memory.assign(extent);
    }
    return new OriginFile{std::move(description),
                          ServedFile(origin_contents(size, std::move(memory)), std::move(connection))};
  });
}

ChangesFile::ChangesFile(std::uint64_t size, std::optional<ServedFile::Connection> adopted)
    : size_(size),
      file_({.size = size, .write = [this](std::string_view bytes, std::uint64_t start) { write(bytes, start); }},
            std::move(adopted)) {}

void ChangesFile::Collection::add(std::string_view bytes, std::uint64_t start) {
  const auto store = [&](std::size_t from, std::size_t to) {
    if (from < to) contents.assign({{start + from, to - from}, draft, draft->append(bytes.substr(from, to - from))});
  };
  std::size_t run = 0;
  if (sift || contents.slice({start, bytes.size()}).empty()) {  // zeros cost nothing to compare with
    std::string before(bytes.size(), '\0');
    contents.read(before, start);
    for (std::size_t at = 0; at < bytes.size(); at += kPageBytes) {
      if (before.compare(at, kPageBytes, bytes.substr(at, kPageBytes)) != 0) continue;
      store(run, at);
      run = at + kPageBytes;
    }
  }
  store(run, bytes.size());
  draft->seal_ahead();
}

void ChangesFile::write(std::string_view bytes, std::uint64_t start) {
  const std::scoped_lock lock(mutex_);
  if (collection_ == nullptr || collection_->failure) return;  // nobody is going to use that snapshot
  try {
    // Each page comes once, so a VMM that sends more would only fill the host's disk.
    if (collection_->draft->size() + bytes.size() > size_)
      throw Error(Fault::unavailable, "Firecracker saved too much");
    collection_->add(bytes, start);
  } catch (const std::exception&) {
    collection_->failure = std::current_exception();
  }
}

ExtentMap ChangesFile::collect(ExtentMap base, std::shared_ptr<Layer> draft, bool sift,
                               const std::function<void()>& save) {
  Collection collection{std::move(base), std::move(draft), sift};
  const auto direct_to = [this](Collection* target) {
    const std::scoped_lock lock(mutex_);
    collection_ = target;
  };
  direct_to(&collection);
  try {
    save();
  } catch (...) {
    direct_to(nullptr);
    throw;
  }
  direct_to(nullptr);
  if (collection.failure) std::rethrow_exception(collection.failure);
  return std::move(collection.contents);
}

}  // namespace tercet::sandbox
