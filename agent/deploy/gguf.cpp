#include "deploy/gguf.h"

#include <array>
#include <fstream>

#include "common/error.h"
#include "common/text.h"

namespace tercet::agent {
namespace {

class GgufReader {
 public:
  static constexpr std::uint32_t kUint32 = 4;
  static constexpr std::uint32_t kString = 8;
  static constexpr std::uint32_t kArray = 9;

  explicit GgufReader(const std::filesystem::path& file) : file_(file), in_(file, std::ios::binary) {
    if (!in_) throw_errno("open " + file.string());
  }

  template <class Number>
  Number number() {
    Number value{};
    if (!in_.read(reinterpret_cast<char*>(&value), sizeof value)) refuse("it is cut short");
    return value;
  }

  std::string text() {
    const auto length = number<std::uint64_t>();
    if (length > 64 << 20) refuse("it has a text of over 64 MiB");
    std::string value(length, '\0');
    if (!in_.read(value.data(), static_cast<std::streamsize>(length))) refuse("it is cut short");
    return value;
  }

  void skip(std::uint32_t type) {
    static constexpr std::array kSizes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    std::uint64_t count = 1;
    if (type == kArray) {
      type = number<std::uint32_t>();
      count = number<std::uint64_t>();
    }
    if (type == kArray || type >= kSizes.size() || count > 1 << 28) refuse("its header is damaged");
    if (type == kString)
      for (; count > 0; --count) text();
    in_.seekg(static_cast<std::streamoff>(count) * kSizes.at(type), std::ios::cur);
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw Error(Fault::invalid, file_.string() + " is not a GGUF model: " + why);
  }

 private:
  std::filesystem::path file_;
  std::ifstream in_;
};

}  // namespace

GgufFacts read_gguf_facts(const std::filesystem::path& file) {
  GgufReader reader(file);
  if (reader.number<std::array<char, 4>>() != std::array{'G', 'G', 'U', 'F'})
    reader.refuse("it does not start like one");
  if (const auto version = reader.number<std::uint32_t>(); version < 2 || version > 3)
    reader.refuse("its version is " + std::to_string(version) + ", not 2 or 3");
  reader.number<std::uint64_t>();  // the count of tensors

  GgufFacts facts;
  for (auto left = reader.number<std::uint64_t>(); left > 0; --left) {
    const std::string key = reader.text();
    const auto type = reader.number<std::uint32_t>();
    if (type == GgufReader::kUint32 && key.ends_with(".context_length"))
      facts.context_tokens = reader.number<std::uint32_t>();
    else if (type == GgufReader::kString && key.starts_with("tokenizer.chat_template"))
      facts.knows_tools |= reader.text().find("tools") != std::string::npos;  // there may be several templates
    else
      reader.skip(type);
  }
  return facts;
}

std::vector<std::string> gguf_parts(const std::string& first) {
  const std::size_t mark = first.rfind("-00001-of-");
  if (mark == std::string::npos || first.size() != mark + 20 || !first.ends_with(".gguf")) return {first};
  std::vector<std::string> parts{first};
  for (std::uint32_t part = 2; part <= parse_integer(first.substr(mark + 10, 5)).value_or(0); ++part) {
    const std::string number = std::to_string(part);
    parts.emplace_back(first).replace(mark + 6 - number.size(), number.size(), number);
  }
  return parts;
}

}  // namespace tercet::agent
