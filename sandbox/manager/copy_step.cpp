#include "manager/copy_step.h"

#include <sys/stat.h>

#include <ctime>

#include "image/copy_archive.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

std::optional<std::uint32_t> parse_mode(const std::string& text) {
  if (text.empty()) return std::nullopt;
  if (text.size() > 5 || text.find_first_not_of("01234567") != std::string::npos ||
      std::stoul(text, nullptr, 8) > 07777)
    throw Error(Fault::invalid, "the mode " + in_quotes(text) + " is not an octal one, such as 755");
  return std::stoul(text, nullptr, 8);
}

bool means_a_folder(Workbench& guest, const CopyOrder& order) try {
  return order.destination.ends_with('/') ||
         GuestCall::as<wire::Entry>(guest.ask(wire::StatPath{order.caller, order.destination})).kind ==
             wire::FileKind::folder;
} catch (const wire::Refusal& refusal) {
  if (refusal.problem() != wire::Problem::not_found) throw;
  return false;
}

void send_contents(Workbench& guest, GuestCall& call, TarReader& tar, std::uint64_t size) {
  std::uint64_t sent = 0;
  const auto send_hole_up_to = [&](std::uint64_t offset) {
    if (offset < sent) throw Error(Fault::invalid, "the archive has a sparse file whose pieces overlap");
    for (std::size_t count = 0; sent < offset; sent += count)
      guest.write(call, std::string(count = std::min(offset - sent, kMiB), '\0'));
  };
  for (auto piece = tar.next_piece(); !piece.bytes.empty(); piece = tar.next_piece()) {
    send_hole_up_to(piece.offset);
    guest.write(call, piece.bytes);
    sent += piece.bytes.size();
  }
  send_hole_up_to(size);
}

}  // namespace

std::string before_wildcards(const std::string& pattern) {
  const std::size_t wildcard = pattern.find_first_of("*?[{\\");
  return wildcard == std::string::npos ? pattern : pattern.substr(0, pattern.rfind('/', wildcard) + 1);
}

void copy_into_guest(Workbench& guest, const std::filesystem::path& archive, const CopyOrder& order) {
  const std::optional<std::uint32_t> mode = parse_mode(order.mode);
  const std::string source = clean_relative_path(std::filesystem::path(order.source).lexically_normal().string());
  const std::string prefix = source.empty() ? "" : source + '/';
  const std::filesystem::path destination = order.destination;
  const bool into_folder = means_a_folder(guest, order);

  GuestCall call = guest.call(wire::PlaceFiles{order.caller, order.owner});
  bool found = false;
  read_copy_archive(archive, order.most_bytes, [&](const CopiedEntry& entry, TarReader& tar) {
    wire::Placement placement{destination, entry.mode, entry.size, entry.modified_s, entry.link, entry.uid, entry.gid};
    if (mode) placement.mode = (entry.mode & S_IFMT) | *mode;
    if (entry.path != source) {
      if (!entry.path.starts_with(prefix)) return;
      placement.path = destination / entry.path.substr(prefix.size());
      placement.renews = order.renews_folders;
    } else if (S_ISDIR(entry.mode)) {
      placement = {destination, S_IFDIR | 0755, 0, entry.modified_s};
    } else if (into_folder) {
      placement.path = destination / std::filesystem::path(source).filename();
    }
    if (S_ISREG(entry.mode) && !entry.link.empty()) {
      if (!entry.link.starts_with(prefix))
        throw Error(Fault::invalid, in_quotes(entry.path) + " is a hard link to a file that is not copied");
      placement.link = destination / entry.link.substr(prefix.size());
    }
    guest.write(call, wire::pack_placement(placement));
    if (entry.size > 0) send_contents(guest, call, tar, entry.size);
    found = true;
  });
  if (!found) throw Error(Fault::not_found, in_quotes(source) + " is not in the uploaded archive");
  call.finish_writing();
  guest.reply(call);
}

void copy_between_guests(Workbench& guest, Workbench& donor, const CopyOrder& order) {
  GuestCall packing = donor.call(
      wire::PackFiles{order.source, order.destination, means_a_folder(guest, order), parse_mode(order.mode)});
  GuestCall call = guest.call(wire::PlaceFiles{order.caller, order.owner});
  for (wire::Reply reply = donor.reply(packing); !std::holds_alternative<wire::Done>(reply);
       reply = donor.reply(packing))
    guest.write(call, GuestCall::as<wire::Output>(reply).bytes);
  call.finish_writing();
  guest.reply(call);
}

void write_into_guest(Workbench& guest, const std::string& text, const CopyOrder& order) {
  const wire::Placement file{order.destination + (means_a_folder(guest, order) ? '/' + order.source : ""),
                             S_IFREG | parse_mode(order.mode).value_or(0644), text.size(), std::time(nullptr)};
  GuestCall call = guest.call(wire::PlaceFiles{order.caller, order.owner});
  guest.write(call, wire::pack_placement(file) + text);
  call.finish_writing();
  guest.reply(call);
}

}  // namespace tercet::sandbox
