#include <gtest/gtest.h>

#include <random>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "loop/config.h"

namespace tercet::agent {
namespace {

constexpr std::string_view kPlantConfig = R"toml(state = "state"
[boundary]
allow = ["10.0.0.0/8"]
[model]
url = "http://10.0.0.1:8080"
context_tokens = 2048
timeout = 1.5
[[mcp]]
name = "plc"
command = "plc-server --line 3"
idempotent = "read"
[[mcp]]
command = "python3"
args = ["a b.py"]
env = { MODE = "test" }
[agent]
instructions = """
Prüfe.
Then act."""
delegates = ["clerk"]
[budget]
steps = 7
[[rule]]
task = '(?P<n>\d+)'
call = "read"
arguments = { register = "${n}", fast = true }
[agents.clerk]
strategy = "Plan"
)toml";

Config config_of(std::string_view text, const ConfigFlags& flags = {}) {
  return parse_config(text, "/site", "a.toml", flags);
}

TEST(AgentConfig, ReadsEverySortOfValue) {
  const Config config = config_of(kPlantConfig);
  EXPECT_EQ(config.state, "/site/state");
  EXPECT_EQ(config.models[0].url, "http://10.0.0.1:8080/v1");
  EXPECT_EQ(config.models[0].reply_tokens, 512);
  EXPECT_EQ(config.models[0].timeout, Milliseconds(1500));
  EXPECT_EQ(config.mcp[0].command, (std::vector<std::string>{"/bin/sh", "-c", "plc-server --line 3"}));
  EXPECT_EQ(config.mcp[0].idempotent, std::vector<std::string>{"read"});
  EXPECT_EQ(config.mcp[1].command, (std::vector<std::string>{"python3", "a b.py"}));
  EXPECT_EQ(config.mcp[1].environment.at("MODE"), "test");
  EXPECT_EQ(config.agents[1].strategy, Strategy::plan);
  EXPECT_EQ(config.agents[1].budget.steps, 7);
  EXPECT_TRUE(config.agents[1].help.rules.empty());
}

TEST(AgentConfig, AFileSavedOnWindowsReadsTheSame) {
  const ScratchFolder folder(testing::TempDir());
  std::string windows = "\xEF\xBB\xBF";
  for (const char character : kPlantConfig) windows += character == '\n' ? "\r\n" : std::string(1, character);
  replace_file(folder.path / "a.toml", windows);
  EXPECT_EQ(load_config(folder.path / "a.toml").agents[0].instructions, "Prüfe.\nThen act.");
}

TEST(AgentConfig, FlagsBecomeSettingsAndGivingThemAgainChangesNothing) {
  const ConfigFlags flags{.model_url = "http://10.0.0.2/v1", .mcp = {"say 'a \"b\"'\n\\"}, .allow = {"x"}, .steps = 9};
  const Config once = config_of(kPlantConfig, flags);
  const Config stored = config_of(once.source);
  EXPECT_EQ(stored.models[0].url, "http://10.0.0.2/v1");
  EXPECT_EQ(stored.mcp.at(2).command.back(), flags.mcp[0]);
  EXPECT_EQ(stored.agents[0].budget.steps, 9);
  EXPECT_EQ(stored.agents[0].instructions, "Prüfe.\nThen act.");
  EXPECT_EQ(stored.agents[0].help.rules.at(0).task, R"((?P<n>\d+))");
  EXPECT_EQ(config_of(once.source, flags).source, once.source);
}

TEST(AgentConfig, AMistakeIsNamedWithItsLine) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"[model]\nURL = 'http://a'", "a.toml:2: model.URL is not a setting; here are url,"},
      {"[model]\nurl = http://a", "a.toml:2:"},
      {"[model]\ntimeout = '30s'", "number of seconds"},
      {"[model]\ntemperature = nan", "from 0 to 2"},
      {"[model]\napi_key_env = 'sk-123'", "not its value"},
      {"[[model]]", "must be one table"},
      {"[budget]\nsteps = 1.5", "whole number"},
      {"[help]\nenabled = 'no'", "true or false"},
      {"[outbox]\nuri = 'http://a'", "outbox.uri is not a setting"},
      {"[boundary]\nallow = ['10.0.0.0/99']", "boundary.allow"},
      {"[[mcp]]\nname = 'a'", "command or url"},
      {"[[rule]]\ntask = '('\nanswer = ''", "rule.task is not a regular expression"},
      {"[[rule]]\nanswer = '${x}'", "${x}, which no pattern captures"},
      {"[[rule]]\nresult = 'a'\nanswer = ''", "rule.after"},
      {"[[rule]]\ntask = 'a'", "call or answer"},
      {"[agent]\ndelegates = 'b'", "agents.b is missing"},
      {"[agents.a]\ndelegates = 'b'\n[agents.b]\ndelegates = 'a'", "in a circle"},
      {"version = 2", "this release reads version 1"},
  };
  for (const auto& each : cases) expect_fault(Fault::invalid, each.second, [&each] { config_of(each.first); });
}

TEST(AgentConfig, AnyDamageGivesAConfigurationOrAnError) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed,*-msc*): a failure must repeat
  int refused = 0;
  for (int trial = 0; trial < 200; ++trial) {
    std::string text(kPlantConfig);
    const std::size_t at = random() % text.size();
    text.replace(at, random() % 8, 1, "[]{}=\"'.\n#0a"[random() % 12]);
    try {
      config_of(text);
    } catch (const Error& error) {
      EXPECT_EQ(error.fault(), Fault::invalid) << text;
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace tercet::agent
