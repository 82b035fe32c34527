#include "snapshot/disk.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>

namespace tercet::sandbox {
namespace {

struct LogRecord {
  std::uint64_t start;
  std::uint64_t length;
  std::uint64_t offset;
};
using LogBytes = std::array<char, sizeof(LogRecord)>;

constexpr const char* kLogExtension = ".log1";  // the digit is the format's version
constexpr const char* kDataExtension = ".data";
constexpr std::chrono::milliseconds kReadAgainAfter{500};

bool may_pass(const Error& error) { return error.fault() == Fault::unavailable || error.fault() == Fault::no_space; }

}  // namespace

Disk::Disk(std::filesystem::path folder, std::uint64_t size, ExtentMap base)
    : folder_(std::move(folder)), size_(size), view_(std::move(base)) {
  std::set<std::uint64_t> logged;
  for (const auto& file : std::filesystem::directory_iterator(folder_)) {
    const std::filesystem::path extension = file.path().extension();
    if (extension != kLogExtension && extension != kDataExtension) continue;
    const std::uint64_t generation = std::stoull(file.path().stem());
    if (extension == kLogExtension) logged.insert(generation);
    next_generation_ = std::max(next_generation_, generation + 1);
  }
  for (const std::uint64_t generation : logged) recover(generation);
}

std::filesystem::path Disk::path_of(std::uint64_t generation, const char* extension) const {
  return folder_ / (std::to_string(generation) + extension);
}

void Disk::recover(std::uint64_t generation) {
  const std::string log = read_file(path_of(generation, kLogExtension));
  std::vector<LogRecord> records;
  for (std::size_t at = 0; at + sizeof(LogRecord) <= log.size(); at += sizeof(LogRecord)) {
    LogBytes bytes{};
    log.copy(bytes.data(), bytes.size(), at);
    records.push_back(std::bit_cast<LogRecord>(bytes));
  }
  // The size comes from the log, as it did before: the file may be sealed already, and must seal the same way again.
  const std::uint64_t size = records.empty() ? 0 : records.back().offset + records.back().length;
  const auto layer = std::make_shared<Layer>(path_of(generation, kDataExtension), size);
  for (const LogRecord& record : records) view_.assign({{record.start, record.length}, layer, record.offset});
  frozen_.push_back({.number = generation, .layer = layer});
}

void Disk::read(std::span<char> into, std::uint64_t start, const std::stop_token& stop) const {
  std::unique_lock lock(mutex_);
  const auto self = reads_.try_emplace(next_read_++).first;
  std::exception_ptr failure;
  for (;;) {
    std::vector<Extent> slice = view_.slice({start, into.size()});
    lock.unlock();
    std::string obstacle;
    try {
      read_extents(std::exchange(slice, {}), into, start, stop);
    } catch (const Error& error) {
      if (may_pass(error) && stop.stop_possible() && !stop.stop_requested())
        obstacle = error.what();
      else
        failure = std::current_exception();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    reads_changed_.notify_all();
    if (obstacle.empty()) break;
    if (std::exchange(self->second, obstacle).empty()) spdlog::warn("a guest's disk waits: {}", obstacle);
    reads_changed_.wait_for(lock, stop, kReadAgainAfter, [] { return false; });
  }
  reads_.erase(self);
  if (failure) std::rethrow_exception(failure);
}

void Disk::finish_reads() const {
  std::unique_lock lock(mutex_);
  for (const std::uint64_t later = next_read_; !reads_.empty() && reads_.begin()->first < later;) {
    for (const auto& [number, obstacle] : reads_)
      if (!obstacle.empty()) throw Error(Fault::unavailable, "the guest's disk is waiting: " + obstacle);
    reads_changed_.wait(lock);
  }
}

bool Disk::is_reading() const {
  const std::scoped_lock lock(mutex_);
  return !reads_.empty();
}

void Disk::append(std::string_view bytes, std::uint64_t start) {
  if (bytes.empty()) return;
  Generation& active = *active_;  // NOLINT(bugprone-unchecked-optional-access): write() made it
  const Extent extent{{start, bytes.size()}, active.layer, active.layer->size()};
  const auto record = std::bit_cast<LogBytes>(LogRecord{start, bytes.size(), extent.offset});
  active.layer->append(bytes);
  try {
    write_at(active.log.get(), {record.data(), record.size()}, active.log_bytes);
  } catch (...) {
    active.layer->take_back(bytes.size());
    throw;
  }
  active.log_bytes += record.size();
  active.written.assign(extent);
  view_.assign(extent);
}

void Disk::write(std::string_view bytes, std::uint64_t start) {
  const std::scoped_lock lock(mutex_);
  if (!active_) {
    auto layer = std::make_shared<Layer>(path_of(next_generation_, kDataExtension), 0);
    Fd log = open_file(path_of(next_generation_, kLogExtension), O_WRONLY | O_CREAT);
    active_ = Generation{.number = next_generation_++, .layer = std::move(layer), .log = std::move(log)};
  }
  // What this generation holds already is overwritten in place, so a draft never outgrows the disk.
  std::uint64_t done = 0;
  for (const Extent& held : active_->written.slice({start, bytes.size()})) {
    append(bytes.substr(done, held.start - start - done), start + done);
    held.layer->write(bytes.substr(held.start - start, held.length), held.offset);
    done = held.end() - start;
  }
  append(bytes.substr(done), start + done);
}

ExtentMap Disk::freeze() {
  const std::scoped_lock lock(mutex_);
  if (active_) frozen_.push_back({.number = active_->number, .layer = active_->layer});
  active_.reset();
  return view_;
}

void Disk::rebase(const ExtentMap& saved) {
  ExtentMap view = saved;
  std::vector<Generation> committed;
  {
    const std::scoped_lock lock(mutex_);
    if (active_) view.overlay(active_->written);
    std::swap(view_, view);
    committed.swap(frozen_);
  }
  // Oldest first, and a log before its data: whatever a crash leaves can then be replayed.
  for (const Generation& generation : committed) {
    unlink(path_of(generation.number, kLogExtension).c_str());
    generation.layer->remove_draft_path();
  }
}

}  // namespace tercet::sandbox
