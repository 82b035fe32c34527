#include <gtest/gtest.h>

#include <random>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "memory/decoding.h"
#include "memory/document_files.h"
#include "memory/passages.h"
#include "memory/word_piece.h"

namespace tercet::agent {
namespace {

using namespace std::string_literals;

std::string decoded(std::string_view bytes, const std::string& encoding = {}) {
  return decode_text(bytes, encoding).value_or(DecodedText{"(not text)"}).text;
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](char byte) { return byte == ' ' || byte == '\n'; });
  return text;
}

bool always_fits(std::string_view /*text*/) { return true; }

TEST(Decoding, MarksAndLineEndsMakeNoDifference) {
  for (const std::string& bytes :
       {"é\nb"s, "é\r\nb"s, "é\rb"s, "é\0\nb"s, "é\r\r\nb"s, "\xef\xbb\xbfé\n\xef\xbb\xbf\x62"s,
        "\xff\xfe\xe9\0\r\0\n\0b\0"s, "\xfe\xff\0\xe9\0\n\0b"s, "\xe9\0\n\0b\0"s, "\0\xe9\0\n\0b"s,
        "\xff\xfe\0\0\xe9\0\0\0\n\0\0\0b\0\0\0"s})
    EXPECT_EQ(decoded(bytes), "é\nb") << to_hex(bytes);
}

TEST(Decoding, WhatIsNotTextIsRefused) {
  EXPECT_EQ(decoded("\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x01\0\0\0"s), "(not text)");
  EXPECT_EQ(decoded("%PDF-1.4\n1 0 obj"), "(not text)");
  EXPECT_EQ(decoded("caf\xe9", "latin1"), "café");
  expect_fault(Fault::invalid, "line 2 is not valid UTF-8", [] { decoded("\xef\xbb\xbfok\ncaf\xe9"); });
  expect_fault(Fault::invalid, "cannot read the encoding klingon", [] { decoded("a", "klingon"); });
}

TEST(Documents, JsonlGivesOneForEachRecord) {
  const auto documents = documents_in(
      "{\"id\": 7, \"Title\": \"T\", \"text\": \"a\"}\n\n\"b\"\n{\"part\": \"valve\", \"size\": 3}\n", "f", true, {});
  ASSERT_EQ(documents.size(), 3);
  EXPECT_EQ(documents[0].name + documents[0].text, "f#7T\na");
  EXPECT_EQ(documents[1].name + documents[1].text, "f#record-2b");
  EXPECT_EQ(documents[2].text, "part: valve\nsize: 3\n");
  EXPECT_TRUE(documents_in("{\"id\": 1}\n{\"text\": null, \"size\": 3}", "f", true, {}).empty());
  expect_fault(Fault::invalid, "f: line 3: ", [] { documents_in("\"a\"\n\n{\"text\": ", "f", true, {}); });
  expect_fault(Fault::invalid, "line 1 already has the id 1",
               [] { documents_in("{\"id\":1}\n{\"id\":1}", "f", true, {}); });
  expect_fault(Fault::invalid, "f: line 1: ", [] { documents_in(std::string(100'000, '['), "f", true, {}); });
}

TEST(Documents, AFolderGivesItsDocumentsAndSaysWhatItLeftOut) {
  const ScratchFolder scratch(std::filesystem::temp_directory_path());
  make_folder(scratch.path / "sub/.git");
  for (const char* name : {"A.TXT", "sub/b.md", "sub/.git/c.txt", "photo.png"}) replace_file(scratch.path / name, "x");
  std::string notices;
  const auto documents =
      read_documents(scratch.path / "sub/../", {.notice = [&](const std::string& text) { notices += text; }});
  ASSERT_EQ(documents.size(), 2);
  EXPECT_EQ(documents[1].name, (scratch.path / "sub/b.md").string());
  EXPECT_NE(notices.find("photo.png"), std::string::npos);
}

TEST(Passages, EachCarriesItsHeadingAndLine) {
  const auto passages = split_passages(
      "intro\n# Plant\n\n## Pumps\nCheck oil.\n```\n# no heading\n```\n## Fans\nClean.\n# End", always_fits);
  ASSERT_EQ(passages.size(), 4);
  EXPECT_EQ(passages[1].text, "# Plant\n\n## Pumps\nCheck oil.\n```\n# no heading\n```");
  EXPECT_EQ(passages[2].text, "## Fans\nClean.");
  EXPECT_EQ(passages[2].line, 10);
  EXPECT_EQ(passages[3].text, "# End");
}

TEST(Passages, RandomTextLosesNothingAndFits) {
  const std::vector<std::string> parts = {
      "word", " ", " ", ". ", "\n", "\n\n", "泵", "。", "🙂", "```", std::string(700, 'x')};
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::string text;
    const std::size_t kinds = parts.size() - random() % 3;
    for (auto count = random() % 400; count > 0; --count) text += parts[random() % kinds];
    const std::size_t limit = 8 + random() % 1200;
    std::string joined;
    for (const Passage& passage : split_passages(text, [&](std::string_view piece) { return piece.size() <= limit; })) {
      ASSERT_LE(passage.text.size(), std::min(limit, kMaxPassageBytes));
      ASSERT_EQ(valid_utf8(passage.text), passage.text);
      joined += passage.text;
    }
    ASSERT_EQ(without_spaces(joined), without_spaces(text)) << seed;
  }
}

TEST(Documents, RandomBytesAreReadOrRefused) {
  const std::string alphabet = "{}[]\":,#` \n\r\0a1\xff\xfe\xef\xbb\xbf\xc3\xa9"s;
  int read = 0;
  for (unsigned seed = 0; seed < 1500; ++seed) {
    std::mt19937 random(seed);
    std::string bytes(random() % 24, ' ');
    for (char& byte : bytes) byte = alphabet[random() % alphabet.size()];
    try {
      for (const Document& document : documents_in(bytes, "f", seed % 4 == 0, {}))
        for (const Passage& passage : split_passages(document.text, always_fits))
          ASSERT_EQ(valid_utf8(passage.text), passage.text);
      ++read;
    } catch (const Error& error) {
      ASSERT_EQ(error.fault(), Fault::invalid);
    }
  }
  EXPECT_GT(read, 300);
}

TEST(WordPieces, TakeTheLongestMatchAndRefuseOtherTokenizers) {
  const WordPiece tokenizer(R"({"pre_tokenizer": {"type": "BertPreTokenizer"},
    "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "strip_accents": null,
                   "lowercase": true},
    "model": {"unk_token": "?", "continuing_subword_prefix": "##", "max_input_chars_per_word": 9,
              "vocab": {"?": 0, "[CLS]": 1, "[SEP]": 2, "ca": 3, "caf": 4, "##e": 5, "$": 6, "泵": 7}}})");
  using Tokens = std::vector<std::int64_t>;
  EXPECT_EQ(tokenizer.encode("CAFÉ$ca泵cax cafeeeeeee \xff", 99), (Tokens{1, 4, 5, 6, 3, 7, 0, 0, 2}));
  EXPECT_EQ(tokenizer.encode("cafe cafe", 5), (Tokens{1, 4, 5, 4, 2}));
  expect_fault(Fault::invalid, "WordPiece", [] { WordPiece(R"({"model": {"type": "BPE"}, "normalizer": null})"); });
}

}  // namespace
}  // namespace tercet::agent
