#include <gtest/gtest.h>
#include <sys/stat.h>

#include <random>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "image/build_context.h"
#include "image/copy_archive.h"
#include "image/dockerfile.h"
#include "image/dockerfile_text.h"

namespace tercet::sandbox {
namespace {

std::string listing_of(std::string_view text, const Variables& given = {}, const std::string& target = "") {
  std::string listing;
  for (const DockerfileStep& each : parse_dockerfile(text, given, target).steps) {
    listing += (listing.empty() ? "" : ";") + each.step.verb;
    if (each.step.stage) listing += '@' + std::to_string(*each.step.stage);
    for (const std::string& word : each.sources) listing += '<' + word;
    for (const std::string& word : each.step.arguments) listing += '|' + word;
    if (!each.step.text.empty()) listing += '=' + expand_variables(each.step.text, {{"A", "a"}}, Dialect::docker);
  }
  return listing;
}

constexpr std::string_view kSampleDockerfile = R"(# syntax=docker/dockerfile:1
ARG V=3
from --platform=$TARGETPLATFORM python:$V AS only
ARG V
ARG UNSET GIVEN=no
env A="b c" \
  # a comment

  D=$V
ENV OLD some words
LABEL a=b
Copy --chown=me --chmod=750 $D/*.py "x y" /app/
RUN ["echo", "$A"]
SHELL ["bash", "-ec"]
RUN echo $((1 << 2)) && cat >f <<-'END'
	# kept
	END
RUN <<END
#!/usr/bin/env python
END
)";

TEST(Dockerfiles, ReadTheSameHoweverTheyWereSaved) {
  const std::string expected =
      "FROM|image|python:3;ARG|V|'3';ARG|GIVEN|'it'\\''s';ENV|A|\"b c\"|D|$V;ENV|OLD|some words;COPY<3/*.py<x "
      "y||/app/|me|750;"
      "RUN|echo|$A;RUN|bash|-ec|echo $((1 << 2)) && cat >f <<-'END'\n# kept\nEND;"
      "RUN|bash|-ec|/usr/bin/env python /dev/fd/3 3<<'END'\n#!/usr/bin/env python\nEND";
  for (const char* ending : {"\n", "\r\n", "\r", "\r\r\n"}) {
    std::string text = "\xEF\xBB\xBF";
    for (const char letter : kSampleDockerfile) text += letter == '\n' ? ending : std::string(1, letter);
    EXPECT_EQ(listing_of(text, {{"GIVEN", "it's"}}), expected);
  }
}

TEST(Dockerfiles, KeepTheStagesThatAreNeeded) {
  const std::string text = R"(ARG TOOL=uv
FROM unused
FROM a AS Build
ARG D=src
SHELL ["bash"]
FROM build AS test
COPY $D .
RUN x
FROM b
COPY --from=BUILD $D/* y /z
COPY --from=$TOOL /uv /bin/
COPY --from=uv /uvx /bin/
COPY --from=1 --chown=1 w /)";
  EXPECT_EQ(listing_of(text),
            "FROM|image|uv;FROM|image|a;ARG|D|src;FROM|image|b;COPY@1|$D/*|/z/||;COPY@1|y|/z/||;COPY@0|/uv|/bin/||;"
            "COPY@0|/uvx|/bin/||;COPY@1|w|/|1|");
  EXPECT_EQ(listing_of(text, {}, "Test"), "FROM|image|a;ARG|D|src;FROM@0;COPY<src||.||;RUN|bash|x");
  expect_fault(Fault::invalid, "no stage called", [&] { listing_of(text, {}, "uv"); });
}

TEST(Dockerfiles, TheLaterOfArgAndEnvHolds) {
  EXPECT_EQ(listing_of("FROM a\nENV A=1\nARG A=2 B=3\nENV B=4\nCOPY $A$B ."),
            "FROM|image|a;ENV|A|1;ARG|A|2;ARG|B|3;ENV|B|4;COPY<24||.||");
}

TEST(Dockerfiles, AnEscapedBackslashContinuesNoLine) {
  EXPECT_EQ(listing_of("FROM a\nENV A b\\\\\nUSER c"), R"(FROM|image|a;ENV|A|b\\;USER|c)");
}

TEST(Dockerfiles, OnlyTheUsualProxiesNeedNoArg) {
  for (const char* platform : {"linux/x86_64", "amd64", "Linux/AMD64/v2", "linux"})
    EXPECT_EQ(listing_of("FROM --platform=" + std::string(platform) + " a"), "FROM|image|a");
  for (const char* platform : {"linux/arm64", "windows/amd64", ""})
    expect_fault(Fault::invalid, "not supported",
                 [&] { listing_of("FROM --platform=" + std::string(platform) + " a"); });
  EXPECT_EQ(listing_of("FROM a", {{"no_proxy", "b"}, {"USE_PROXY", "c"}}), "FROM|image|a;ARG|no_proxy|'b'");
}

TEST(Dockerfiles, CopyHereDocuments) {
  const std::string body = R"("$A" '${A}' \$A \\ \" \n $(id))";
  EXPECT_EQ(listing_of("FROM a\nCOPY <<x <<-'y' /d\n" + body + "\nx\n\t" + body + "\n\ty"),
            R"(FROM|image|a;COPY|x|/d/||="a" 'a' $A \ \" \n $(id))"
            "\n;COPY|y|/d/||=" +
                body + '\n');
}

TEST(Dockerfiles, WhatIsWrongIsNamedWithItsLine) {
  std::string shifts = "FROM a\nRUN b";
  for (int count = 0; count < 257; ++count) shifts += " << c";
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {"# nothing", "no FROM"},
           {"RUN x", "line 1: RUN comes before FROM"},
           {"FROM a AS b\n\nFROM c AS B", "line 3: there is a stage called"},
           {"FROM a AS b\nCOPY --from=b c d", "not an earlier stage"},
           {"FROM a\nFROM b\nCOPY --from=9 c d", "not an earlier stage"},
           {"FROM a\nRUN --mount=type=secret x", "type=secret"},
           {"FROM a\nADD https://b.invalid c", "URL"},
           {"FROM a\nCOPY b", "a destination"},
           {"FROM a\nENV A='b", "not closed"},
           {"FROM a\nRUN <<E\nb", "line 2: no line ends"},
           {"FROM a\nRUN caf\xE9", "line 2: it is not UTF-8"},
           {shifts, "line 2: more than 256"},
           {"FROM a\nRUM x", "not an instruction"},
           {"# escape=`\nFROM a", "escape"},
           {std::string("\xFF\xFE"
                        "F\0",
                        4),
            "UTF-16"},
           {std::string(kMaxDockerfileBytes + 1, '#'), "1 MiB"}})
    expect_fault(Fault::invalid, words, [&] { parse_dockerfile(text, {}); });
}

TEST(Dockerfiles, MutationsAreReadOrRefused) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  constexpr std::string_view kMarks = "\\\"'${}<-[\n =:#\xFF";
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    std::string text(kSampleDockerfile);
    for (int change = 0; change < 3; ++change) text[random() % text.size()] = kMarks[random() % kMarks.size()];
    try {
      parse_dockerfile(text, {});
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_TRUE(refused > 0 && refused < 300) << refused;
}

TEST(Expansions, FollowEachDialect) {
  const Variables known{{"A", "x.y.z"}, {"E", ""}, {"BIG", std::string(100'000, 'b')}};
  const auto docker = [&](const std::string& word) { return expand_variables(word, known, Dialect::docker); };
  EXPECT_EQ(docker("$A/${A}$N ${E:-d}${E-d} ${E:+p}${E+q} ${N:-${A%.*}} $1$"), "x.y.z/x.y.z d q x.y $1$");
  EXPECT_EQ(docker("${A#*.} ${A##*.} ${A%%.*} ${A#q}"), "y.z z x x.y.z");
  EXPECT_EQ(docker(R"('$A\' "$A\"\n'" \$A\ )"), R"($A\ x.y.z"\n' $A )");
  EXPECT_EQ(expand_variables(R"x('$A' "\n $(id))x", known, Dialect::e2b), R"x('x.y.z' "\n $(id))x");
  std::string deep;
  for (int level = 0; level < 40; ++level) deep += "${N:-";
  expect_fault(Fault::invalid, "nested", [&] { docker(deep); });
  expect_fault(Fault::invalid, "127 KiB", [&] { docker("$BIG$BIG"); });
  expect_fault(Fault::invalid, "not supported", [&] { docker("${A/x/y}"); });
}

TEST(BuildContexts, HoldWhatIsNotIgnored) {
  const ScratchFolder scratch(testing::TempDir());
  const std::filesystem::path folder = scratch.path / "context";
  const std::filesystem::path archive = scratch.path / "tar";
  for (const char* name : {"a.py", "b.log", "src/c.py", "src/deep/d.log", "out/e", "out/keep"}) {
    make_folder((folder / name).parent_path());
    replace_file(folder / name, "1");
  }
  replace_file(folder / ".dockerignore", "\xEF\xBB\xBF**/*.log\r\n\r\n# a.py\r\n /out/ \r\n!out/keep\r\n.*");
  std::filesystem::create_symlink("..", folder / "src/up");
  std::filesystem::create_symlink("..", folder / ".out");
  const BuildContext context(folder, folder / "Dockerfile");
  const auto packed = [&](const std::string& pattern) {
    context.pack(context.find(pattern), archive);
    std::string names;
    read_copy_archive(archive, 9,
                      [&](const CopiedEntry& entry, TarReader&) { names += entry.path + entry.link + ' '; });
    return names;
  };
  EXPECT_EQ(packed("."), " a.py out/keep src src/c.py src/deep src/up.. ");
  EXPECT_EQ(packed("/s*/*.py"), " c.py ");
  EXPECT_EQ(packed("../out/"), " keep ");
  expect_fault(Fault::invalid, "more than 0 MiB",
               [&] { read_copy_archive(archive, 0, [](const CopiedEntry&, TarReader&) {}); });
  expect_fault(Fault::invalid, ".dockerignore names it", [&] { context.find("b.log"); });
  expect_fault(Fault::invalid, "leads out", [&] { context.find("src/up/.out/tar"); });
  EXPECT_EQ(context.find("*"), (std::vector{folder / "a.py", folder / "out", folder / "src"}));  // .out does no harm

  for (const auto& [exception, kept] : {std::pair{"a.py", false},
                                        {"src/*.py", false},
                                        {"src/*/d.log", true},
                                        {"**/d.*", true},
                                        {"s*/**/d.log", true}}) {
    replace_file(scratch.path / "own.dockerignore", std::string("src/deep\n!") + exception);
    EXPECT_EQ(BuildContext(folder, scratch.path / "own").find("src/dee?").size(), kept ? 1 : 0) << exception;
  }

  replace_file(scratch.path / "own.dockerignore", "*.py");
  EXPECT_EQ(BuildContext(folder, scratch.path / "own").find("?.*"), std::vector{folder / "b.log"});

  replace_file(scratch.path / "own.dockerignore", "**.log");
  EXPECT_TRUE(BuildContext(folder, scratch.path / "own").find("src/deep/*").empty());

  std::filesystem::create_symlink("b.log", folder / "link");
  std::filesystem::create_symlink("loop", folder / "loop");
  EXPECT_TRUE(context.find("l*").empty());

  const auto hash = [&] { return context.pack({folder}, archive); };
  const std::string first = hash();
  replace_file(folder / "a.py", "1");
  replace_file(folder / "b.log", "2");
  EXPECT_EQ(hash(), first);
  replace_file(folder / "a.py", "2");
  EXPECT_NE(hash(), first);
  replace_file(folder / "a.py", "1", 0700);
  EXPECT_NE(hash(), first);
}

}  // namespace
}  // namespace tercet::sandbox
