#include <fcntl.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <span>
#include <thread>

#include "cli/commands.h"
#include "cli/output.h"
#include "common/encoding.h"
#include "common/scratch_folder.h"
#include "image/blob_store.h"
#include "image/build_context.h"
#include "image/dockerfile.h"

namespace tercet::sandbox {
namespace {

// A Dockerfile, sent through the routes that E2B's SDK builds with.
class RemoteBuild {
 public:
  RemoteBuild(const BuildArguments& arguments, std::filesystem::path file)
      : arguments_(arguments), file_(std::move(file)), context_(arguments.context, file_) {}

  Json run() {
    Dockerfile dockerfile;
    blaming("",
            [&] { dockerfile = parse_dockerfile(read_file(file_), arguments_.build_arguments, arguments_.target); });
    for (const std::string& note : dockerfile.notes) progress_(file_.string() + ": " + printable(note));
    Json opened = client_.control("POST", "/v3/templates", arguments_.request());
    template_path_ = "/templates/" + opened.at("templateID").get<std::string>();
    const std::string build_path = template_path_ + "/builds/" + opened.at("buildID").get<std::string>();
    const std::vector<std::string> origin = origin_of(dockerfile.steps[0].step.arguments[1]);
    places_["base"] = place_of_line(dockerfile.steps[0].line);
    for (const DockerfileStep& each : std::span(dockerfile.steps).subspan(1))
      blaming(place_of_line(each.line),
              [&] { each.sources.empty() && !each.makes_folder ? add(each.step, each.line) : add_copies(each); });
    client_.control("POST", "/v2" + build_path,
                    {{"dialect", "docker"},
                     {origin[0] == "image" ? "fromImage" : "fromTemplate", origin[1]},
                     {"steps", steps_},
                     {"startCmd", arguments_.start_command},
                     {"readyCmd", arguments_.ready_command},
                     {"force", arguments_.no_cache}});
    follow(build_path);
    return opened;
  }

 private:
  void blaming(const std::string& place, const std::function<void()>& work) const try {
    work();
  } catch (const std::exception& error) {
    throw Error(Fault::invalid, file_.string() + ": " + place + error.what());
  }

  // As in Docker, what was made here comes before a registry's image. A template that only bears its image's name does
  // not.
  std::vector<std::string> origin_of(const std::string& name) {
    try {
      const Json known = client_.control("GET", "/v2/templates/" + percent_encode(name));
      if (known.at("buildID") != known.at("templateID") || known.at("names") != Json::array({known.at("image")}))
        return {"template", name};
    } catch (const HttpError& error) {
      if (error.status() != 404) throw;
    }
    return {"image", with_absolute_path(name)};
  }

  void add(Step step, int line) {
    check_step(step, Dialect::docker, kMaxSteps);  // the parser has seen to the stages
    if (step.verb == "FROM" && !step.stage) step.arguments = origin_of(step.arguments[1]);
    steps_.push_back({{"type", step.verb}, {"args", step.arguments}});
    if (!step.files.empty()) steps_.back()["filesHash"] = step.files;
    if (!step.text.empty()) steps_.back()["text"] = step.text;
    if (step.stage) steps_.back()["fromStage"] = *step.stage;
    places_[std::to_string(steps_.size())] = place_of_line(line);
  }

  void add_copies(const DockerfileStep& copy) {
    const auto send = [&](const std::string& source, const std::filesystem::path& file, const std::string& hash) {
      upload(file, hash);
      Step step = copy.step;
      step.arguments[0] = source;
      step.files = hash;
      add(std::move(step), copy.line);
    };
    const std::filesystem::path archive = scratch_.path / "files.tar";
    if (copy.makes_folder) {
      send(".", archive, context_.pack({}, archive));
      return;
    }
    std::vector<std::filesystem::path> sources;
    for (const std::string& pattern : copy.sources)
      std::ranges::copy(context_.find(pattern), std::back_inserter(sources));
    const bool is_one_file = sources.size() == 1 && !std::filesystem::is_directory(sources[0]);
    if (sources.empty()) progress_(file_.string() + ": " + place_of_line(copy.line) + "no file matches");

    std::vector<std::filesystem::path> plain;
    const auto send_plain = [&] {
      if (!plain.empty()) send(is_one_file ? plain[0].filename() : ".", archive, context_.pack(plain, archive));
      plain.clear();
    };
    for (const std::filesystem::path& source : sources) {
      if (copy.unpacks && is_tar_file(source)) {
        send_plain();
        const std::string digest = digest_of_file(source);
        send(".", source, digest.substr(digest.find(':') + 1));
      } else {
        plain.push_back(source);
      }
    }
    send_plain();
  }

  void upload(const std::filesystem::path& archive, const std::string& hash) {
    // The hash leaves out the files' times.
    if (!arguments_.no_cache && client_.control("GET", template_path_ + "/files/" + hash).at("present") == true) return;
    const Fd file = open_file(archive, O_RDONLY);
    progress_("uploading " + std::to_string((file_size(file.get()) + 1023) / 1024) + " KiB");
    Transfer transfer = client_.control_transfer("PUT", "/tercet/uploads/" + hash);
    transfer.body_file = file.get();
    transfer.abandoned = [this] { return signals_.stop_signal() != 0; };
    client_.perform(transfer);
  }

  void follow(const std::string& build_path) {
    for (std::size_t shown = 0;;) {
      if (signals_.stop_signal() != 0) client_.control("DELETE", "/tercet" + build_path);
      const Json status = client_.control("GET", build_path + "/status?logsOffset=" + std::to_string(shown));
      const Json& lines = status.at("logEntries");
      for (const Json& line : lines) std::cerr << printable(line.at("message").get<std::string>()) + '\n';
      shown += lines.size();
      if (!lines.empty()) continue;
      if (status.at("status") == "ready") return;
      if (status.at("status") == "error") {
        const std::string message = status.at("reason").at("message");
        throw Error(Fault::invalid, file_.string() + ": " + places_[status.at("reason").at("step")] + message);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }

  const SignalWatcher signals_;
  const Progress progress_ = signals_.interruptible_progress();
  const BuildArguments& arguments_;
  const std::filesystem::path file_;
  const BuildContext context_;
  const ScratchFolder scratch_{std::filesystem::temp_directory_path()};
  Client client_{Endpoint::from_environment()};
  std::string template_path_;
  Json steps_ = Json::array();
  std::map<std::string, std::string> places_;  // by the server's name for a step
};

}  // namespace

void build_command(const BuildArguments& arguments, bool json) {
  if (!std::filesystem::is_directory(arguments.context))
    throw Error(Fault::invalid, "the context " + arguments.context + " is not a folder; name a Dockerfile with -f");
  const Json built =
      RemoteBuild(arguments, arguments.dockerfile.empty() ? arguments.context + "/Dockerfile" : arguments.dockerfile)
          .run();
  print_line(json ? dump_json(built)
                  : built.at("names").at(0).get<std::string>() + ':' + built.at("buildID").get<std::string>());
}

}  // namespace tercet::sandbox
