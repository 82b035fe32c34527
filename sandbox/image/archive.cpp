#include "image/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>

#include <cerrno>

#include "common/error.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kArchiveReadBytes = std::size_t{256} * 1024;

std::string archive_message(archive* handle) {
  const char* message = archive_error_string(handle);
  return message != nullptr ? message : "it ends too early";
}

[[noreturn]] void throw_damaged(archive* handle) {
  throw Error(Fault::invalid, "the archive is damaged, truncated or not a tar file (" + archive_message(handle) + ")");
}

}  // namespace

Decompressor::Decompressor(const std::filesystem::path& path)
    : file_(open_file(path, O_RDONLY)), reader_(archive_read_new(), archive_read_free) {
  for (const auto enable :
       {archive_read_support_filter_gzip, archive_read_support_filter_zstd, archive_read_support_filter_xz,
        archive_read_support_filter_bzip2, archive_read_support_format_raw, archive_read_support_format_empty})
    enable(reader_.get());
  if (archive_read_open_fd(reader_.get(), file_.get(), kArchiveReadBytes) != ARCHIVE_OK) throw_damaged(reader_.get());
  archive_entry* whole = nullptr;
  const int status = archive_read_next_header(reader_.get(), &whole);
  ended_ = status == ARCHIVE_EOF;
  if (!ended_ && status != ARCHIVE_OK) throw_damaged(reader_.get());
}

std::string_view Decompressor::next() {
  const void* bytes = nullptr;
  std::size_t size = 0;
  while (!ended_ && size == 0) {
    la_int64_t offset = 0;
    const int status = archive_read_data_block(reader_.get(), &bytes, &size, &offset);
    ended_ = status == ARCHIVE_EOF;
    if (!ended_ && status != ARCHIVE_OK) throw_damaged(reader_.get());
  }
  return ended_ ? std::string_view() : std::string_view(static_cast<const char*>(bytes), size);
}

TarReader::TarReader(Source source) : source_(std::move(source)), reader_(archive_read_new(), archive_read_free) {
  archive_read_support_format_tar(reader_.get());
  archive_read_support_format_empty(reader_.get());
  const auto read = [](archive*, void* context, const void** bytes) -> la_ssize_t {
    auto& self = *static_cast<TarReader*>(context);
    try {
      const std::string_view block = self.source_();
      *bytes = block.data();
      return static_cast<la_ssize_t>(block.size());
    } catch (...) {
      self.source_failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  };
  if (archive_read_open(reader_.get(), this, nullptr, read, nullptr) != ARCHIVE_OK) fail();
}

void TarReader::fail() const {
  if (source_failure_) std::rethrow_exception(source_failure_);
  throw_damaged(reader_.get());
}

archive_entry* TarReader::next_entry() {
  archive_entry* entry = nullptr;
  const int status = archive_read_next_header(reader_.get(), &entry);
  if (source_failure_) fail();
  if (status == ARCHIVE_EOF) return nullptr;
  // A name that the locale cannot express is kept as its bytes, which is all that Linux wants.
  const bool raw_name =
      status == ARCHIVE_WARN && archive_message(reader_.get()).find("can't be converted") != std::string::npos;
  if (status != ARCHIVE_OK && !raw_name) fail();
  if (archive_entry_pathname(entry) == nullptr || archive_entry_size(entry) < 0)
    throw Error(Fault::invalid, "the archive has an entry without a name or a size");
  entry_size_ = archive_entry_size(entry);
  return entry;
}

TarReader::Piece TarReader::next_piece() {
  const void* bytes = nullptr;
  std::size_t size = 0;
  la_int64_t offset = 0;
  while (size == 0) {
    const int status = archive_read_data_block(reader_.get(), &bytes, &size, &offset);
    if (status == ARCHIVE_EOF) return {};
    if (status != ARCHIVE_OK) fail();
  }
  const auto start = static_cast<std::uint64_t>(offset);
  if (start > entry_size_ || size > entry_size_ - start)
    throw Error(Fault::invalid, "the archive has a sparse file with data beyond its size");
  return {start, {static_cast<const char*>(bytes), size}};
}

ArchiveWriter::ArchiveWriter(const std::filesystem::path& path, Format format)
    : path_(path),
      file_(open_file(path, O_WRONLY | O_CREAT | O_TRUNC, 0644)),
      writer_(archive_write_new(), archive_write_free) {
  const auto set_format = format == Format::cpio ? archive_write_set_format_cpio_newc : archive_write_set_format_gnutar;
  require(set_format(writer_.get()) == ARCHIVE_OK && archive_write_open_fd(writer_.get(), file_.get()) == ARCHIVE_OK);
}

void ArchiveWriter::begin_entry(const std::string& name, const struct stat& status, const std::string& link) {
  const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(), archive_entry_free);
  archive_entry_set_pathname(entry.get(), name.c_str());
  archive_entry_set_mode(entry.get(), status.st_mode);
  archive_entry_set_nlink(entry.get(), 1);
  archive_entry_set_rdev(entry.get(), status.st_rdev);
  archive_entry_set_size(entry.get(), status.st_size);
  archive_entry_set_mtime(entry.get(), status.st_mtime, 0);
  if (!link.empty()) archive_entry_set_symlink(entry.get(), link.c_str());
  require(archive_write_header(writer_.get(), entry.get()) == ARCHIVE_OK);
}

void ArchiveWriter::write(std::string_view bytes) {
  require(bytes.empty() || archive_write_data(writer_.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
}

void ArchiveWriter::add(const std::string& name, unsigned mode, std::string_view contents, std::uint64_t device) {
  begin_entry(name, {.st_mode = mode, .st_rdev = device, .st_size = std::ssize(contents)});
  write(contents);
}

void ArchiveWriter::add_copy(const std::string& name, const std::filesystem::path& source, const struct stat& status) {
  begin_entry(name, status, S_ISLNK(status.st_mode) ? std::filesystem::read_symlink(source) : "");
  if (!S_ISREG(status.st_mode)) return;
  const Fd file = open_file(source, O_RDONLY);
  std::string block;
  for (off_t done = 0; done < status.st_size; done += std::ssize(block)) {
    block.resize(std::min<std::size_t>(status.st_size - done, kArchiveReadBytes));
    read_at(file.get(), block, done);
    write(block);
  }
}

void ArchiveWriter::finish() { require(archive_write_close(writer_.get()) == ARCHIVE_OK); }

void ArchiveWriter::require(bool succeeded) const {
  if (succeeded) return;
  throw Error(archive_errno(writer_.get()) == ENOSPC ? Fault::no_space : Fault::internal,
              "cannot write " + path_.string() + ": " + archive_message(writer_.get()));
}

}  // namespace tercet::sandbox
