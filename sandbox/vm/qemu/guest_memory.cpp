#include "vm/qemu/guest_memory.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <string>

#include "common/error.h"
#include "vm/qemu/preload.h"
#include "vm/qemu/qmp.h"

namespace tercet::sandbox {
namespace {

// Each run costs a mapping now and at every restore, so beyond this many, the narrowest clean gaps are saved too.
constexpr std::size_t kMostRuns = 2048;
constexpr std::size_t kCopyBytes = 64 * kPageBytes;  // stays in the processor's cache between reading and writing

bool is_anonymous(std::uint64_t pagemap_entry) {
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62;
  constexpr std::uint64_t kFilePage = std::uint64_t{1} << 61;
  return (pagemap_entry & kPresentOrSwapped) != 0 && (pagemap_entry & kFilePage) == 0;
}

void send_request(int mapper, MapRequest& request, std::vector<int> files) {
  iovec body{&request, request.bytes()};
  msghdr message{.msg_iov = &body, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(MapRequest::Files))> control{};
  std::erase(files, -1);
  if (const std::size_t bytes = files.size() * sizeof(int); bytes > 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    *rights = {.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), files.data(), bytes);
  }
  checked(sendmsg(mapper, &message, MSG_NOSIGNAL | MSG_DONTWAIT), "ask the VMM to map memory");
}

ino_t inode_of(const Layer& layer) {
  struct stat status{};
  checked(fstat(layer.fd(), &status), "examine a layer");
  return status.st_ino;
}

}  // namespace

GuestMemory::GuestMemory(pid_t vmm, Fd mapper, Range memory) : vmm_(vmm), mapper_(std::move(mapper)), memory_(memory) {}

void GuestMemory::await_mapper() {
  std::array<char, sizeof(int)> reply{};
  receive_all(mapper_.get(), reply, Qmp::deadline());
  errno = std::bit_cast<int>(reply);
  if (errno != 0) throw_errno("map a layer over the guest's memory");
}

void GuestMemory::outlive_server() {
  MapRequest nothing;
  send_request(mapper_.get(), nothing, {});
  await_mapper();
}

void GuestMemory::map_extents(const std::vector<Extent>& extents, int brake) {
  MapRequest request;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    const Extent& extent = extents[i];
    request.mappings[request.count++] = {memory_.start + extent.start, extent.length, extent.offset};
    if (request.count < request.mappings.size() && i + 1 < extents.size() && extents[i + 1].layer == extent.layer)
      continue;
    send_request(mapper_.get(), request, {extent.layer->fd(), brake});
    await_mapper();
    request.count = 0;
  }
}

void GuestMemory::map(const ExtentMap& contents, int brake) {
  std::vector<Extent> wanted = contents.extents_not_in(mapped_);
  for (const Extent& extent : wanted)
    if (extent.end() > memory_.length) throw Error(Fault::corrupt, "a snapshot has more memory than its machine");
  verify_extents(wanted);
  std::ranges::stable_sort(wanted, {}, &Extent::layer);
  map_extents(wanted, brake);
  mapped_ = clean_ = contents;
  unaccounted_.clear();
}

std::vector<Range> GuestMemory::changed_ranges() const {
  const Fd pagemap = open_file("/proc/" + std::to_string(vmm_) + "/pagemap", O_RDONLY);
  std::vector<Range> runs;
  std::array<std::uint64_t, 8192> entries;
  const std::uint64_t pages = memory_.length / kPageBytes;
  for (std::uint64_t first = 0; first < pages; first += entries.size()) {
    const std::size_t count = std::min<std::uint64_t>(entries.size(), pages - first);
    read_at(pagemap.get(), {reinterpret_cast<char*>(entries.data()), count * sizeof(std::uint64_t)},
            (memory_.start / kPageBytes + first) * sizeof(std::uint64_t));
    for (std::size_t i = 0; i < count; ++i) {
      if (!is_anonymous(entries[i])) continue;
      const std::uint64_t start = (first + i) * kPageBytes;
      if (!runs.empty() && runs.back().end() == start)
        runs.back().length += kPageBytes;
      else
        runs.push_back({start, kPageBytes});
    }
  }
  runs.insert(runs.end(), unaccounted_.begin(), unaccounted_.end());
  return coalesce(std::move(runs), kMostRuns);
}

ExtentMap GuestMemory::save(const std::shared_ptr<Layer>& draft) {
  std::vector<char> buffer(kCopyBytes);
  std::vector<iovec> pieces;
  std::size_t gathered = 0;
  const auto copy_gathered = [&] {
    const iovec into{buffer.data(), gathered};
    const ssize_t copied = process_vm_readv(vmm_, &into, 1, pieces.data(), pieces.size(), 0);
    if (checked(copied, "read the guest's memory") != static_cast<ssize_t>(gathered))
      throw Error(Fault::unavailable, "part of the guest's memory cannot be read");
    draft->append({buffer.data(), gathered});
    draft->seal_ahead();
    pieces.clear();
    gathered = 0;
  };

  ExtentMap contents = clean_;
  for (const Range& run : changed_ranges()) {
    contents.assign({run, draft, draft->size() + gathered});
    for (std::uint64_t done = 0; done < run.length;) {
      const std::size_t length = std::min<std::uint64_t>(run.length - done, buffer.size() - gathered);
      // NOLINTNEXTLINE(performance-no-int-to-ptr): an address in another process
      pieces.push_back({reinterpret_cast<void*>(memory_.start + run.start + done), length});
      done += length;
      gathered += length;
      if (gathered == buffer.size()) copy_gathered();
    }
  }
  if (gathered > 0) copy_gathered();
  return contents;
}

std::vector<GuestMemory::Area> GuestMemory::areas() const {
  std::vector<Area> found;
  const std::string text = read_file("/proc/" + std::to_string(vmm_) + "/maps");
  // START-END PERMISSIONS OFFSET DEVICE INODE PATH
  for (std::string_view rest = text; !rest.empty();) {
    const auto take = [&rest](char separator) {
      const std::string_view field = rest.substr(0, rest.find(separator));
      rest.remove_prefix(std::min(rest.size(), field.size() + 1));
      return field;
    };
    const auto take_number = [&](char separator, int base) {
      const std::string_view field = take(separator);
      std::uint64_t number = 0;
      std::from_chars(field.begin(), field.end(), number, base);
      return number;
    };
    const std::uint64_t begin = take_number('-', 16);
    const std::uint64_t end = take_number(' ', 16);
    take(' ');
    const std::uint64_t offset = take_number(' ', 16);
    take(' ');
    const ino_t inode = take_number('\n', 10);
    if (begin >= memory_.start && end <= memory_.end())
      found.push_back({{begin - memory_.start, end - begin}, inode, offset});
  }
  return found;
}

// Only map() puts a layer back, and what the guest writes meanwhile is found as any change is.
void GuestMemory::forget_freed() {
  if (Clock::now() < next_look_for_freed_) return;
  next_look_for_freed_ = Clock::now() + kFreedInterval;
  std::vector<Range> backed;
  std::uint64_t from = 0;
  for (const Area& area : areas()) {
    if (area.inode != 0) continue;
    if (area.start > from) backed.push_back({from, area.start - from});
    from = std::max(from, area.end());
  }
  if (memory_.length > from) backed.push_back({from, memory_.length - from});
  for (ExtentMap* map : {&clean_, &mapped_}) {
    ExtentMap kept;
    for (const Range& range : backed)
      for (const Extent& extent : map->slice(range)) kept.assign(extent);
    *map = std::move(kept);
  }
}

void GuestMemory::adopt(const ExtentMap& head) {
  clean_ = head;
  next_look_for_freed_ = Clock::now();
  for (const Area& area : areas()) {
    if (area.inode == 0) continue;
    std::uint64_t accounted = area.start;
    for (const Extent& extent : head.slice(area)) {
      if (inode_of(*extent.layer) != area.inode || extent.offset != area.offset + (extent.start - area.start)) continue;
      if (extent.start > accounted) unaccounted_.push_back({accounted, extent.start - accounted});
      mapped_.assign(extent);
      accounted = extent.end();
    }
    if (area.end() > accounted) unaccounted_.push_back({accounted, area.end() - accounted});
  }
}

}  // namespace tercet::sandbox
