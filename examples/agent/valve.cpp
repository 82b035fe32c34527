// An agent inside a program, with a tool of the program's own:  valve CONFIG.toml "Close the valve."
// Kill it and start it again: the run has a name, so it goes on where it stopped.
#include <tercet/agent.h>

#include <exception>
#include <iostream>

using tercet::agent::Agent;
using tercet::agent::Outcome;
using tercet::agent::RunStatus;
using tercet::agent::ToolCall;
using tercet::agent::ToolResult;

int main(int count, char** arguments) try {
  if (count != 3) {
    std::cerr << "usage: valve CONFIG.toml TASK\n";
    return 2;
  }
  Agent agent = Agent::from_file(arguments[1]);
  agent.add_tool({.name = "close_valve", .description = "Closes the main valve."}, [](const ToolCall& call) {
    std::cout << "closing the valve, with the key " << call.id << '\n';
    return ToolResult{Outcome::done, "The valve is closed."};
  });

  const auto report = agent.run(arguments[2], {.id = "valve"});
  std::cout << (report.status == RunStatus::done ? report.answer : report.reason) << '\n';
  return report.status == RunStatus::done ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
