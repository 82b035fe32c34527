#include <gtest/gtest.h>

#include <random>

#include "api/envd/gzip.h"
#include "api/envd/multipart.h"
#include "common/error.h"

namespace tercet::sandbox::envd {
namespace {

using Parts = std::vector<std::pair<std::string, std::string>>;

ByteSource in_pieces(std::string_view bytes, std::size_t piece) {
  return [bytes, piece](std::span<char> into) mutable {
    const std::size_t count = bytes.copy(into.data(), std::min(piece, into.size()));
    bytes.remove_prefix(count);
    return count;
  };
}

template <class Reader>
std::string read_all(Reader& reader, std::size_t piece) {
  std::string all;
  std::string block(piece, '\0');
  while (const std::size_t count = reader.read(block)) all.append(block, 0, count);
  return all;
}

Parts split_parts(std::string_view body, std::size_t piece = 100) {
  MultipartReader reader("multipart/form-data; charset=utf-8; Boundary=\"a b\"", in_pieces(body, piece));
  Parts parts;
  while (const auto part = reader.next_part()) parts.emplace_back(part->file_name, read_all(reader, piece % 7 + 1));
  return parts;
}

constexpr std::string_view kTwoFiles =
    "a preamble\r\n--a b\r\n"
    "content-disposition: form-data; name=\"file\"; filename=\"/tmp/é; \\\\x.txt\"\r\nContent-Type: text/plain\r\n\r\n"
    "\r\n--a \r\n--a\r\n\r\n--a b \r\n"
    "Content-Disposition: form-data; filename=empty; name=file\r\n\r\n"
    "\r\n--a b--";

TEST(Multipart, ReadsTheSameInPiecesOfAnySize) {
  const Parts expected{{"/tmp/é; \\x.txt", "\r\n--a \r\n--a\r\n"}, {"empty", ""}};
  for (std::size_t piece = 1; piece <= kTwoFiles.size(); ++piece) ASSERT_EQ(split_parts(kTwoFiles, piece), expected);
}

TEST(Multipart, RefusesABodyThatIsCutOrEndless) {
  for (std::size_t size = 0; size < kTwoFiles.size(); ++size)
    EXPECT_THROW(split_parts(kTwoFiles.substr(0, size)), Error) << size;
  EXPECT_THROW(split_parts("--a b\r\nX: " + std::string(20'000, 'x') + "\r\n\r\n\r\n--a b--"), Error);
  EXPECT_THROW(MultipartReader("multipart/form-data", in_pieces("", 1)), Error);
}

std::string compressed(std::string_view bytes) {
  GzipWriter writer;
  const std::string start = writer.add(bytes);
  return start + writer.finish();
}

std::string expanded(std::string_view bytes, std::size_t piece) {
  GzipReader reader(in_pieces(bytes, piece));
  return read_all(reader, piece);
}

TEST(Gzip, ReadsEveryMemberInPiecesOfAnySize) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  std::string noise(100'000, '\0');
  for (char& byte : noise) byte = static_cast<char>(random());
  const std::string zeros(300'000, '\0');
  const std::string body = compressed(noise) + compressed("") + compressed(zeros);
  for (const std::size_t piece : {1, 7, 4096, 1'000'000}) EXPECT_TRUE(expanded(body, piece) == noise + zeros) << piece;
}

TEST(Gzip, RefusesWhatIsCutOrDamaged) {
  const std::string body = compressed("some text");
  for (std::size_t size = 0; size < body.size(); ++size) EXPECT_THROW(expanded(body.substr(0, size), 5), Error) << size;
  EXPECT_THROW(expanded(body + "and more", 5), Error);
}

}  // namespace
}  // namespace tercet::sandbox::envd
