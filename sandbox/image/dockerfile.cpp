#include "image/dockerfile.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <span>

#include "common/error.h"
#include "common/text.h"
#include "image/dockerfile_text.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

using Words = std::vector<std::string>;

[[noreturn]] void refuse_instruction(const std::string& why) { throw Error(Fault::invalid, why); }

std::string in_capitals(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return text;
}

// As ARCH, or OS/ARCH with perhaps a variant.
bool is_our_platform(const std::string& platform) {
  const Words parts = split_on(in_capitals(platform), '/');
  const std::string machine = parts.empty() ? "" : parts[parts[0] == "LINUX" && parts.size() > 1 ? 1 : 0];
  return machine == "AMD64" || machine == "X86_64" || machine == "X86-64" || machine == "LINUX";
}

struct ParsedStage {
  std::string name;
  std::vector<DockerfileStep> steps;  // the first is its FROM
  bool is_copied_image = false;       // only a COPY --from names it
  Variables known;
  Words shell{"/bin/sh", "-c"};
  std::string user;
};

// Those that the last one needs, with each reference to a stage renumbered.
std::vector<DockerfileStep> needed_steps(std::vector<ParsedStage> stages, std::size_t last) {
  std::set<std::size_t> needed{last};
  for (std::size_t index = last + 1; index-- > 0;) {
    if (!needed.contains(index)) continue;
    for (const DockerfileStep& each : stages[index].steps)
      if (each.step.stage) needed.insert(*each.step.stage);
  }
  std::vector<std::size_t> order(needed.begin(), needed.end());
  std::ranges::stable_partition(order, [&](std::size_t index) { return stages[index].is_copied_image; });
  std::vector<DockerfileStep> steps;
  for (const std::size_t index : order) {
    for (DockerfileStep& each : stages[index].steps) {
      if (each.step.stage) each.step.stage = std::ranges::find(order, *each.step.stage) - order.begin();
      steps.push_back(std::move(each));
    }
  }
  return steps;
}

class DockerfileParser {
 public:
  DockerfileParser(std::string_view text, const Variables& given) : reader_(text), given_(given) {}

  Dockerfile parse(const std::string& target) {
    for (std::string text; !(text = reader_.next()).empty();) {
      try {
        read_instruction(text);
      } catch (const Error& error) {
        throw Error(Fault::invalid, place_of_line(reader_.line()) + error.what());
      }
    }
    if (stages_.empty()) refuse_instruction("it has no FROM");
    const std::optional<std::size_t> last = target.empty() ? numbered_.back() : find_stage(target);
    if (!last) refuse_instruction("it has no stage called " + in_quotes(target));
    for (const auto& [name, value] : given_)
      if (!declared_.contains(name)) notes_.push_back("no ARG takes the build argument " + name);
    return {needed_steps(std::move(stages_), *last), std::move(notes_)};
  }

 private:
  void read_instruction(std::string_view rest) {
    const std::string verb = in_capitals(take_quoted_word(rest));
    const auto is_one_of = [&](std::initializer_list<std::string_view> verbs) {
      return std::ranges::find(verbs, verb) != verbs.end();
    };
    if (is_one_of({"LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL"})) return;
    if (is_one_of({"CMD", "ENTRYPOINT", "HEALTHCHECK", "ONBUILD"})) {
      note(verb + " is not run");
      return;
    }
    if (!is_one_of({"FROM", "ARG", "ENV", "RUN", "SHELL", "COPY", "ADD", "USER", "WORKDIR"}))
      refuse_instruction(in_quotes(verb) + " is not an instruction");
    if (stages_.empty() && !is_one_of({"FROM", "ARG"})) refuse_instruction(verb + " comes before FROM");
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
      Words command = exact.value_or(stage().shell);
      if (!exact) command.push_back(with_here_documents(rest));
      add({verb, std::move(command)});
    } else if (verb == "SHELL") {
      stage().shell = json_words(rest).value_or(Words());
      if (stage().shell.empty()) refuse_instruction(R"(SHELL needs a list, such as ["/bin/bash", "-c"])");
    } else if (verb == "COPY" || verb == "ADD") {
      read_copy(rest, std::move(flags), verb == "ADD");
    } else {
      if (verb == "USER") stage().user = rest;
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
      if ((copies && (name == "--chown" || name == "--chmod" || name == "--link")) ||
          (verb == "COPY" && name == "--from"))
        flags[name] = value;
      else if (verb == "RUN" && name == "--mount" && value.find("type=cache") != std::string::npos)
        read_cache_mount(value);
      else if (verb != "FROM" || name != "--platform" || !is_our_platform(expand_global(value)))
        refuse_instruction(verb + ' ' + in_quotes(flag) + " is not supported");
    }
    return flags;
  }

  // Its folder stays, so one of root's would be in the way of the user's later steps.
  void read_cache_mount(const std::string& options) {
    Variables fields;
    for (const std::string& field : split_on(options, ','))
      fields[field.substr(0, field.find('='))] = field.substr(field.find('=') + 1);
    const std::string target = fields["target"] + fields["dst"] + fields["destination"];
    if (target.empty()) refuse_instruction("a cache mount needs a target");
    const std::string owner = fields["uid"] + (fields.contains("gid") ? ':' + fields["gid"] : "");
    note("no cache is mounted, so what is written there stays in the template");
    add({"COPY", {".", target + '/', owner.empty() ? stage().user : owner, ""}});
    stage().steps.back().makes_folder = true;
  }

  void read_from(const Words& words) {
    if (words.size() != 1 && (words.size() != 3 || in_capitals(words[1]) != "AS"))
      refuse_instruction("FROM needs one image");
    const std::string name = words.size() == 3 ? words[2] : "";
    if (find_stage(name)) refuse_instruction("there is a stage called " + in_quotes(name) + " already");
    const std::string image = expand_global(words[0]);
    if (image.empty()) refuse_instruction("the image's name comes to nothing");
    const std::optional<std::size_t> parent = find_stage(image);
    ParsedStage next;
    if (parent) {
      const ParsedStage& model = stages_[*parent];
      next = {.known = model.known, .shell = model.shell, .user = model.user};
    }
    next.name = in_capitals(name);
    numbered_.push_back(stages_.size());
    stages_.push_back(std::move(next));
    add({.verb = "FROM", .arguments = parent ? Words() : Words{"image", image}, .stage = parent});
    for (const auto& [given, value] : given_)
      if (is_proxy_argument(given)) read_argument(given);
  }

  std::optional<std::size_t> find_stage(const std::string& name) const {
    const auto found = std::ranges::find(stages_, in_capitals(name), &ParsedStage::name);
    if (name.empty() || found == stages_.end()) return std::nullopt;
    return found - stages_.begin();
  }

  // A stage by its name or number, or else an image.
  std::size_t find_donor(const std::string& name) {
    if (name.empty()) refuse_instruction("--from needs a stage or an image");
    std::optional<std::size_t> found = find_stage(name);
    if (const auto number = parse_integer<std::size_t>(name))
      found = numbered_[std::min(*number, numbered_.size() - 1)];
    if (found == numbered_.back()) refuse_instruction(in_quotes(name) + " is not an earlier stage");
    if (found) return *found;
    const Words origin{"image", name};
    for (std::size_t index = 0; index < stages_.size(); ++index)
      if (stages_[index].is_copied_image && stages_[index].steps[0].step.arguments == origin) return index;
    stages_.push_back({.steps = {{{"FROM", origin}, reader_.line()}}, .is_copied_image = true});
    return stages_.size() - 1;
  }

  void read_argument(const std::string& word) {
    const std::size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    declared_.insert(name);
    std::string value;
    if (given_.contains(name))
      value = shell_word(given_.at(name));
    else if (equals != std::string::npos)
      value = word.substr(equals + 1);
    else if (globals_.contains(name))
      value = shell_word(globals_.at(name));
    else
      return;
    if (stages_.empty()) {
      globals_[name] = expand_global(value);
      return;
    }
    stage().known[name] = expand(value);
    add({"ARG", {name, value}});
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
    }
    changed.merge(stage().known);
    stage().known = std::move(changed);
    add(std::move(step));
  }

  // Each source becomes a step, except that those in the context stay together.
  void read_copy(std::string_view rest, Variables flags, bool unpacks) {
    const Words words = json_words(rest).value_or(quoted_words(rest));
    if (words.size() < 2) refuse_instruction("it needs a source and a destination");
    const std::optional<std::size_t> donor =
        flags.contains("--from") ? std::optional(find_donor(expand_global(flags["--from"]))) : std::nullopt;
    const std::string destination = words.back() + (words.size() > 2 && !words.back().ends_with('/') ? "/" : "");
    const auto copy_of = [&](const std::string& source) {
      return Step{"COPY", {source, destination, flags["--chown"], flags["--chmod"]}};
    };
    Words sources;
    for (const std::string& word : std::span(words).first(words.size() - 1)) {
      if (const std::optional<HereDocument> document = reader_.here_document(word)) {
        Step step = copy_of(document->name);
        step.text = document->is_literal ? shell_word(document->body) : interpolating_word(document->body);
        add(std::move(step));
      } else if (donor) {
        Step step = copy_of(word);
        step.stage = donor;
        add(std::move(step));
      } else {
        const std::string& source = sources.emplace_back(expand(word));
        if (source.empty()) refuse_instruction(in_quotes(word) + " comes to nothing");
        if (source.find("://") != std::string::npos || source.starts_with("git@"))
          refuse_instruction("a URL is not supported as a source: download it with RUN");
      }
    }
    if (!sources.empty()) add(copy_of(""), std::move(sources), unpacks);
  }

  // The shell reads them itself, unless one is the whole command.
  std::string with_here_documents(std::string_view command) {
    std::string script(command);
    const Words words = quoted_words(command);
    for (std::size_t index = 0; index < words.size(); ++index) {
      const auto document = reader_.here_document(words[index], index + 1 < words.size() ? words[index + 1] : "");
      if (!document) continue;
      const std::string& body = document->body;
      if (index == 0 && words.size() == (words[0] == "<<" || words[0] == "<<-" ? 2 : 1)) {
        if (!body.starts_with("#!")) return body;
        script = body.substr(2, body.find('\n') - 2) + " /dev/fd/3 3<<" + shell_word(document->name);
      }
      script.append("\n").append(body).append(document->name);
    }
    return script;
  }

  ParsedStage& stage() { return stages_[numbered_.back()]; }
  // The image's own variables are not known here. The server expands all but names and the context's files again.
  std::string expand(const std::string& word) { return expand_variables(word, stage().known, Dialect::docker); }
  std::string expand_global(const std::string& word) const { return expand_variables(word, globals_, Dialect::docker); }
  void note(const std::string& text) { notes_.push_back(place_of_line(reader_.line()) + text); }

  void add(Step step, Words sources = {}, bool unpacks = false) {
    const nlohmann::json words{step.arguments, step.text};
    using Handler = nlohmann::json::error_handler_t;
    if (words.dump(-1, ' ', false, Handler::ignore) != words.dump(-1, ' ', false, Handler::replace))
      refuse_instruction("it is not UTF-8; save the file as that");
    if (++step_count_ > kMaxSteps) refuse_instruction("there are more than 1000 steps");
    stage().steps.push_back({std::move(step), reader_.line(), std::move(sources), unpacks});
  }

  InstructionReader reader_;
  const Variables& given_;
  // The arguments before the first FROM.
  Variables globals_{{"TARGETPLATFORM", "linux/amd64"}, {"TARGETOS", "linux"}, {"TARGETARCH", "amd64"},
                     {"BUILDPLATFORM", "linux/amd64"},  {"BUILDOS", "linux"},  {"BUILDARCH", "amd64"}};
  std::set<std::string> declared_;
  std::vector<ParsedStage> stages_;
  std::vector<std::size_t> numbered_;  // those that have a FROM in the file
  std::size_t step_count_ = 0;
  Words notes_;
};

}  // namespace

Dockerfile parse_dockerfile(std::string_view text, const Variables& build_arguments, const std::string& target) {
  return DockerfileParser(text, build_arguments).parse(target);
}

}  // namespace tercet::sandbox
