#include "snapshot/cached_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "common/sha256.h"
#include "remote/transfers.h"
#include "snapshot/extents.h"
#include "snapshot/file_holds.h"
#include "snapshot/layer_cache.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint64_t kCacheChunkBytes = CachedFile::kChunkBlocks * kBlockBytes;
constexpr std::uint64_t kLeastBlocksAhead = 2;
constexpr std::uint64_t kMostBlocksInRequest = 64;
constexpr std::uint64_t kMostBlocksBridged = 4;  // fetching these and dropping them is quicker than another request

}  // namespace

CachedFile::CachedFile(std::shared_ptr<LayerCache> cache, int file, std::shared_ptr<const Seal> seal, Time used)
    : cache_(std::move(cache)),
      file_(file),
      seal_(std::move(seal)),
      chunks_used_(seal_->size / kCacheChunkBytes + 1),
      claimed_(seal_->verified.size()) {
  for (std::atomic<Time>& chunk : chunks_used_) chunk = used;
}

CachedFile::~CachedFile() { cache_->note_release(seal_->name, file_); }

bool CachedFile::is_verified(Range blocks) const {
  for (std::uint64_t block = blocks.start; block < blocks.end(); ++block)
    if (!seal_->verified[block]) return false;
  return true;
}

CachedFile::Blocks CachedFile::unverified(std::vector<Range> blocks) const {
  Blocks found;
  for (const Range& range : coalesce(std::move(blocks)))
    for (std::uint64_t block = range.start; block < range.end(); ++block)
      if (!seal_->verified[block]) found.push_back(block);
  return found;
}

// As many as are here just before it. That doubles along a file that is read in order, however many readers there are.
std::uint64_t CachedFile::blocks_to_read_ahead(std::uint64_t first) const {
  const std::uint64_t most = std::min(first, cache_->most_bytes_ahead() / kBlockBytes);
  std::uint64_t behind = 0;
  while (behind < most && seal_->verified[first - behind - 1]) ++behind;
  return std::max(behind, kLeastBlocksAhead);
}

void CachedFile::read(std::span<char> into, std::uint64_t offset, const std::stop_token& stop) {
  while (!into.empty()) {
    const std::size_t length = std::min<std::uint64_t>(into.size(), kCacheChunkBytes - offset % kCacheChunkBytes);
    read_in_chunk(into.first(length), offset, stop);
    into = into.subspan(length);
    offset += length;
  }
}

void CachedFile::read_in_chunk(std::span<char> into, std::uint64_t offset, const std::stop_token& stop) {
  const Range blocks = seal_->blocks_of({offset, into.size()});
  std::uint64_t missed = 0;
  for (;;) {
    chunks_used_[offset / kCacheChunkBytes] = std::chrono::system_clock::now();
    const std::uint64_t evictions = evictions_;
    if (const Blocks needed = unverified({blocks}); !needed.empty()) {
      missed += obtain(needed, blocks_to_read_ahead(needed.front()), stop);
      continue;
    }
    read_at(file_, into, offset);
    if (evictions_ == evictions) break;
  }
  cache_->count(blocks.length, missed);
  cache_->make_room();
}

void CachedFile::fetch(const std::vector<Range>& bytes) {
  std::vector<Range> blocks;
  std::uint64_t count = 0;
  for (const Range& range : bytes) count += blocks.emplace_back(seal_->blocks_of(range)).length;
  const Blocks needed = unverified(std::move(blocks));
  cache_->count(count, needed.empty() ? 0 : obtain(needed, 0, {}));
  if (!needed.empty()) cache_->make_room();
}

bool CachedFile::is_whole() { return load(unverified({{0, seal_->verified.size()}}), 0, nullptr, {}); }

void CachedFile::fill_from(int other) {
  const auto copy = [other](Range range) {
    std::string bytes(range.length, '\0');
    read_at(other, bytes, range.start);
    return bytes;
  };
  if (!load(unverified({{0, seal_->verified.size()}}), 0, copy, {}))
    throw damaged_layer(seal_->name, "it has changed since it was sealed");
}

// Returns how many were not here.
std::uint64_t CachedFile::obtain(const Blocks& needed, std::uint64_t ahead, const std::stop_token& stop) {
  if (load(needed, 0, nullptr, stop)) return 0;  // what is here must not wait for what would be read ahead
  const auto missing = std::ranges::count_if(needed, [&](std::uint64_t block) { return !seal_->verified[block]; });
  const auto from_bucket = [&](Range range) { return cache_->fetch_range(seal_->name, range, stop); };
  for (int tries = 0; tries < 2; ++tries)  // the first may have been damaged on its way
    if (load(needed, ahead, from_bucket, stop)) return missing;
  throw damaged_layer(seal_->name, "a block fails its checksum in S3");
}

// False if a needed block is neither here nor at the source. Each block is loaded by one thread, which others wait for.
bool CachedFile::load(const Blocks& needed, std::uint64_t ahead, const Source& source, const std::stop_token& stop) {
  const auto is_missing = [&](std::uint64_t block) { return !seal_->verified[block]; };
  const auto is_claimed = [&](std::uint64_t block) { return static_cast<bool>(claimed_[block]); };
  const auto is_free = [&](std::uint64_t block) { return is_missing(block) && !is_claimed(block); };
  std::unique_lock lock(mutex_);
  while (std::ranges::any_of(needed, is_missing)) {
    Blocks mine;
    std::ranges::copy_if(needed, std::back_inserter(mine), is_free);
    if (mine.empty()) {
      const std::exception_ptr earlier = last_failure_;
      if (!loaded_.wait(lock, stop, [&] { return std::ranges::none_of(needed, is_claimed); }))
        throw Error(Fault::unavailable, "a read was abandoned");
      // Or each waiter in turn would take as long again to find that S3 is away.
      if (last_failure_ != earlier && std::ranges::any_of(needed, is_missing)) std::rethrow_exception(last_failure_);
      continue;
    }
    const auto own_needed = static_cast<std::ptrdiff_t>(mine.size());
    const std::uint64_t end = std::min<std::uint64_t>(needed.back() + 1 + ahead, claimed_.size());
    for (std::uint64_t block = needed.back() + 1; block < end && is_free(block); ++block) mine.push_back(block);
    for (const std::uint64_t block : mine) claimed_[block] = true;

    lock.unlock();
    std::exception_ptr failure;
    try {
      load_claimed(mine, source);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();

    for (const std::uint64_t block : mine) claimed_[block] = false;
    if (failure && !stop.stop_requested()) last_failure_ = failure;
    loaded_.notify_all();
    if (std::none_of(mine.begin(), mine.begin() + own_needed, is_missing)) continue;
    if (failure) std::rethrow_exception(failure);
    return false;
  }
  return true;
}

void CachedFile::load_claimed(const Blocks& claimed, const Source& source) {
  std::vector<std::span<const std::uint64_t>> runs;
  for (std::size_t first = 0, next = 1; first < claimed.size(); first = next++) {
    while (next < claimed.size() && claimed[next] - claimed[next - 1] <= kMostBlocksBridged + 1 &&
           claimed[next] - claimed[first] < kMostBlocksInRequest)
      ++next;
    runs.emplace_back(&claimed[first], next - first);
  }
  transfer_in_parallel(runs.size(), [&](std::size_t i) { load_run(runs[i], source); });
}

bool CachedFile::is_intact_here(std::uint64_t block) const {
  static const std::string of_zeros = sha256(std::string(kBlockBytes, '\0'));
  const auto start = static_cast<off_t>(block * kBlockBytes);
  if (lseek(file_, start, SEEK_DATA) >= start + kBlockBytes) return seal_->agrees(block, of_zeros);
  return seal_->agrees(block, block_checksum(file_, seal_->size, block));
}

void CachedFile::load_run(std::span<const std::uint64_t> run, const Source& source) {
  Blocks missing;
  for (const std::uint64_t block : run) {
    if (is_intact_here(block))
      seal_->verified[block] = true;
    else
      missing.push_back(block);
  }
  if (missing.empty() || !source) return;

  const Range whole = seal_->bytes_of({missing.front(), missing.back() + 1 - missing.front()});
  const std::string bytes = source(whole);
  const Fd writer = reopen_file(file_, O_WRONLY);
  for (const std::uint64_t block : missing) {
    const Range place = seal_->bytes_of({block, 1});
    const std::string_view contents = std::string_view(bytes).substr(place.start - whole.start, place.length);
    if (!seal_->agrees(block, sha256(contents))) continue;
    write_at(writer.get(), contents, place.start);
    chunks_used_[block / kChunkBlocks] = std::chrono::system_clock::now();
    seal_->verified[block] = true;
  }
  cache_->note_change(seal_->name, file_);
}

// A second link is a running disk's draft, which is not committed yet, and which the next server would read unchecked.
bool CachedFile::may_evict() const {
  struct stat status{};
  return in_bucket_ && fstat(file_, &status) == 0 && status.st_nlink <= 1;
}

std::vector<CachedFile::Chunk> CachedFile::evictable_chunks() const {
  std::vector<Chunk> chunks;
  if (!may_evict()) return chunks;
  const auto limit =
      static_cast<off_t>(seal_->size - seal_->size % kBlockBytes);  // the rest shares the trailer's pages
  for (off_t at = 0; (at = lseek(file_, at, SEEK_DATA)) >= 0 && at < limit;) {
    const off_t hole = std::clamp(lseek(file_, at, SEEK_HOLE), at + 1, limit);
    while (at < hole) {
      const std::uint64_t index = at / kCacheChunkBytes;
      const off_t end = std::min(hole, static_cast<off_t>((index + 1) * kCacheChunkBytes));
      if (chunks.empty() || chunks.back().index != index) chunks.push_back({index, 0, chunks_used_[index]});
      chunks.back().bytes += end - at;
      at = end;
    }
  }
  return chunks;
}

bool CachedFile::evict(std::uint64_t chunk) {
  const std::uint64_t first = chunk * kChunkBlocks;
  const std::uint64_t end = std::min(first + kChunkBlocks, seal_->size / kBlockBytes);
  const Fd writer = reopen_file(file_, O_WRONLY);
  {
    const std::scoped_lock lock(mutex_);
    if (!may_evict() || !exclude_holds(writer.get())) return false;
    for (std::uint64_t block = first; block < end; ++block)
      if (claimed_[block]) return false;
    for (std::uint64_t block = first; block < end; ++block) seal_->verified[block] = false;
    ++evictions_;
    checked(fallocate(writer.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(first * kBlockBytes),
                      static_cast<off_t>((end - first) * kBlockBytes)),
            "make a hole in a cached layer");
  }
  cache_->note_change(seal_->name, file_);
  return true;
}

}  // namespace tercet::sandbox
