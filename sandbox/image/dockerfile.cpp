#include "image/dockerfile.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <span>

#include "common/error.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

using Words = std::vector<std::string>;

[[noreturn]] void refuse_instruction(const std::string& why) { throw Error(Fault::invalid, why); }

std::string in_capitals(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return text;
}

// Removes the first word and the blanks after it. The word keeps its quotes and backslashes.
std::string take_quoted_word(std::string_view& text) {
  std::size_t end = 0;
  for (char quote = 0; end < text.size() && (quote != 0 || (text[end] != ' ' && text[end] != '\t')); ++end) {
    if (text[end] == '\\' && quote != '\'')
      ++end;
    else if (quote == 0 ? text[end] == '"' || text[end] == '\'' : text[end] == quote)
      quote = quote == 0 ? text[end] : '\0';
  }
  std::string word(text.substr(0, end));
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t", end)));
  return word;
}

Words quoted_words(std::string_view text) {
  Words words;
  while (!text.empty()) words.push_back(take_quoted_word(text));
  return words;
}

// As in Docker, what is not a JSON list of strings is ordinary text.
std::optional<Words> json_words(std::string_view text) {
  if (!text.starts_with('[')) return std::nullopt;
  const auto list = nlohmann::json::parse(text, nullptr, false);
  if (list.is_discarded() || !std::all_of(list.begin(), list.end(), [](auto& item) { return item.is_string(); }))
    return std::nullopt;
  return list.get<Words>();
}

// What expands to exactly this.
std::string literal_word(const std::string& text) {
  std::string word;
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return '\'' + word + '\'';
}

class DockerfileParser {
 public:
  DockerfileParser(std::string_view text, const Variables& given) : lines_(lines_of_text(text)), given_(given) {}

  Dockerfile parse() {
    for (std::string text; !(text = next_instruction()).empty();) {
      try {
        read_instruction(text);
      } catch (const Error& error) {
        throw Error(Fault::invalid, "line " + std::to_string(line_) + ": " + error.what());
      }
    }
    if (result_.image.empty()) refuse_instruction("it has no FROM");
    for (const auto& [name, value] : given_)
      if (!declared_.contains(name)) result_.notes.push_back("no ARG takes the build argument " + name);
    return std::move(result_);
  }

 private:
  // Joins continued lines, between which there may be comments and empty ones.
  std::string next_instruction() {
    std::string text;
    while (next_ < lines_.size()) {
      const std::string& line = lines_[next_++];
      const std::string bare = without_blanks(line);
      if (line_ == 0 && bare.starts_with('#') && bare.ends_with('`') && in_capitals(bare).find("ESCAPE") < 4)
        refuse_instruction("the directive escape=` is not supported");
      if (bare.empty() || bare.starts_with('#')) continue;
      if (text.empty()) line_ = static_cast<int>(next_);
      text += bare.ends_with('\\') ? line.substr(0, line.rfind('\\')) : line;
      if (!bare.ends_with('\\')) break;
    }
    return without_blanks(text);
  }

  void read_instruction(std::string_view rest) {
    const std::string verb = in_capitals(take_quoted_word(rest));
    const auto is_one_of = [&](std::initializer_list<std::string_view> verbs) {
      return std::ranges::find(verbs, verb) != verbs.end();
    };
    if (is_one_of({"LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL"})) return;
    if (is_one_of({"CMD", "ENTRYPOINT", "HEALTHCHECK", "ONBUILD"})) return note(verb + " is not run");
    if (!is_one_of({"FROM", "ARG", "ENV", "RUN", "SHELL", "COPY", "ADD", "USER", "WORKDIR"}))
      refuse_instruction(in_quotes(verb) + " is not an instruction");
    if (result_.image.empty() && !is_one_of({"FROM", "ARG"})) refuse_instruction(verb + " comes before FROM");
    Variables flags = take_flags(verb, rest);
    if (rest.empty()) refuse_instruction(verb + " has no arguments");

    if (verb == "FROM") {
      read_from(quoted_words(rest));
    } else if (verb == "ARG") {
      for (const std::string& word : quoted_words(rest)) read_argument(word);
    } else if (verb == "ENV") {
      read_environment(rest);
    } else if (verb == "RUN") {
      const std::optional<Words> exact = json_words(rest);
      Words command = exact.value_or(shell_);
      if (!exact) command.push_back(with_here_documents(rest));
      add({verb, std::move(command)});
    } else if (verb == "SHELL") {
      shell_ = json_words(rest).value_or(Words());
      if (shell_.empty()) refuse_instruction(R"(SHELL needs a list, such as ["/bin/bash", "-c"])");
    } else if (verb == "COPY" || verb == "ADD") {
      read_copy(rest, flags["--chown"], flags["--chmod"], verb == "ADD");
    } else {
      add({verb, {std::string(rest)}});
    }
  }

  Variables take_flags(const std::string& verb, std::string_view& rest) {
    Variables flags;
    const bool copies = verb == "COPY" || verb == "ADD";
    while (rest.starts_with("--")) {
      const std::string flag = take_quoted_word(rest);
      const std::string name = flag.substr(0, flag.find('='));
      const std::string value = flag.substr(std::min(flag.size(), name.size() + 1));
      if (copies && (name == "--chown" || name == "--chmod" || name == "--link"))
        flags[name] = value;
      else if (verb == "RUN" && name == "--mount" && value.find("type=cache") != std::string::npos)
        note("no cache is mounted, so what is written there stays in the template");
      else if (verb != "FROM" || name != "--platform" || !expand(value).starts_with("linux/amd64"))
        refuse_instruction(verb + ' ' + in_quotes(flag) + " is not supported");
    }
    return flags;
  }

  void read_from(const Words& words) {
    if (!result_.image.empty())
      refuse_instruction("a second FROM is not supported: build the image with Docker, and use that");
    if (words.size() != 1 && (words.size() != 3 || in_capitals(words[1]) != "AS"))
      refuse_instruction("FROM needs one image");
    result_.image = expand(words[0]);
    if (result_.image.empty()) refuse_instruction("the image's name comes to nothing");
    globals_ = std::exchange(known_, {});
    for (const auto& [name, value] : given_)  // Docker declares these by itself
      if (in_capitals(name).ends_with("_PROXY")) read_argument(name);
  }

  void read_argument(const std::string& word) {
    const std::size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    declared_.insert(name);
    std::string value;
    if (given_.contains(name))
      value = literal_word(given_.at(name));
    else if (equals != std::string::npos)
      value = word.substr(equals + 1);
    else if (globals_.contains(name))
      value = literal_word(globals_.at(name));
    else
      return;
    if (!in_environment_.contains(name)) known_[name] = expand(value);
    if (!result_.image.empty()) add({"ARG", {name, value}});
  }

  void read_environment(std::string_view rest) {
    Step step{"ENV"};
    const Words words = quoted_words(rest);
    if (words.size() > 1 && words[0].find('=') == std::string::npos) {  // the old form, NAME VALUE
      step.arguments.push_back(take_quoted_word(rest));
      step.arguments.emplace_back(rest);
    } else {
      for (const std::string& word : words) {
        const std::size_t equals = word.find('=');
        if (equals == std::string::npos) refuse_instruction("ENV needs NAME=VALUE, not " + in_quotes(word));
        step.arguments.insert(step.arguments.end(), {word.substr(0, equals), word.substr(equals + 1)});
      }
    }
    Variables changed;
    for (std::size_t index = 0; index < step.arguments.size(); index += 2) {
      const std::string& name = step.arguments[index] = expand(step.arguments[index]);
      changed[name] = expand(step.arguments[index + 1]);
      in_environment_.insert(name);
    }
    changed.merge(known_);
    known_ = std::move(changed);
    add(std::move(step));
  }

  void read_copy(std::string_view rest, const std::string& owner, const std::string& mode, bool unpacks) {
    const Words words = json_words(rest).value_or(quoted_words(rest));
    if (words.size() < 2) refuse_instruction("it needs a source and a destination");
    Words sources;
    for (const std::string& word : std::span(words).first(words.size() - 1)) {
      if (word.starts_with("<<")) refuse_instruction("a here-document is supported in RUN only: RUN cat >FILE <<EOF");
      const std::string& source = sources.emplace_back(expand(word));
      if (source.empty()) refuse_instruction(in_quotes(word) + " comes to nothing");
      if (source.find("://") != std::string::npos || source.starts_with("git@"))
        refuse_instruction("a URL is not supported as a source: download it with RUN");
    }
    add({"COPY", {"", words.back(), owner, mode}}, std::move(sources), unpacks);
  }

  // The shell reads them itself, unless one is the whole command.
  std::string with_here_documents(std::string_view command) {
    std::string script(command);
    const Words words = quoted_words(command);
    for (std::size_t index = 0; index < words.size(); ++index) {
      const std::size_t start = words[index].find_first_not_of("0123456789");
      if (start == std::string::npos || words[index].compare(start, 2, "<<") != 0) continue;
      std::string name = words[index].substr(start + 2);
      const bool strips_tabs = name.starts_with('-');
      name.erase(0, strips_tabs ? 1 : 0);
      const bool apart = name.empty() && index + 1 < words.size();
      if (apart) name = words[index + 1];
      std::erase_if(name, [](char letter) { return letter == '"' || letter == '\''; });
      if (name.empty() || name.starts_with('<')) continue;

      std::string body;
      std::size_t end = next_;
      for (; end < lines_.size(); ++end) {
        const std::string& whole = lines_[end];
        const std::string line = whole.substr(strips_tabs ? std::min(whole.size(), whole.find_first_not_of('\t')) : 0);
        if (line == name) break;
        body += line + '\n';
      }
      if (end == lines_.size() && apart) continue;  // a shift, as in $((1 << 4))
      if (end == lines_.size()) refuse_instruction("no line ends the here-document " + in_quotes(name));
      next_ = end + 1;
      if (words.size() == (apart ? 2 : 1) && index == 0) {
        if (!body.starts_with("#!")) return body;
        script = body.substr(2, body.find('\n') - 2) + " /dev/fd/3 3<<" + literal_word(name);
      }
      script.append("\n").append(body).append(name);
    }
    return script;
  }

  // The image's own variables are not known here. The server expands all but names and sources again, with them.
  std::string expand(const std::string& word) const { return expand_variables(word, known_, Dialect::docker); }
  void note(const std::string& text) { result_.notes.push_back("line " + std::to_string(line_) + ": " + text); }
  void add(Step step, Words sources = {}, bool unpacks = false) {
    const nlohmann::json words = step.arguments;
    using Handler = nlohmann::json::error_handler_t;
    if (words.dump(-1, ' ', false, Handler::ignore) != words.dump(-1, ' ', false, Handler::replace))
      refuse_instruction("it is not UTF-8; save the file as that");
    if (result_.steps.size() >= kMaxSteps) refuse_instruction("there are more than 1000 steps");
    result_.steps.push_back({std::move(step), line_, std::move(sources), unpacks});
  }

  const Words lines_;
  const Variables& given_;
  std::size_t next_ = 0;
  int line_ = 0;
  Variables known_{{"TARGETPLATFORM", "linux/amd64"}, {"TARGETOS", "linux"}, {"TARGETARCH", "amd64"},
                   {"BUILDPLATFORM", "linux/amd64"},  {"BUILDOS", "linux"},  {"BUILDARCH", "amd64"}};
  Variables globals_ = known_;  // the arguments before FROM
  std::set<std::string> declared_;
  std::set<std::string> in_environment_;
  Words shell_{"/bin/sh", "-c"};
  Dockerfile result_;
};

}  // namespace

std::vector<std::string> lines_of_text(std::string_view text) {
  if (text.size() > kMaxDockerfileBytes) throw Error(Fault::invalid, "it is larger than 1 MiB");
  if (text.find('\0') != std::string_view::npos)
    throw Error(Fault::invalid, "it has NUL bytes, as UTF-16 has; save it as UTF-8");
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const char ending = text.find('\n') == std::string_view::npos ? '\r' : '\n';
  std::vector<std::string> lines;
  while (!text.empty()) {
    std::string& line = lines.emplace_back(text.substr(0, text.find(ending)));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    line.erase(line.find_last_not_of('\r') + 1);
  }
  return lines;
}

Dockerfile parse_dockerfile(std::string_view text, const Variables& build_arguments) {
  return DockerfileParser(text, build_arguments).parse();
}

}  // namespace tercet::sandbox
