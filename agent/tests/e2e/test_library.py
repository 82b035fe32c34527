"""The example program, built against the installed library."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from agent_harness import ROOT
from scripted_model import call, say

BUILD = Path(os.environ.get("TERCET_AGENT_BUILD") or ROOT / "build/programs")


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_builds_and_shares_its_state_with_the_command(agent, model, tmp_path):
    if not (BUILD / "agent").exists():
        pytest.skip(f"there is no build of the agent in {BUILD}")
    output("cmake", "--build", BUILD, "--target", "tercet_agent")
    output("cmake", "--install", BUILD, "--component", "agent_library", "--prefix", tmp_path / "prefix")
    example = shutil.copytree(ROOT / "examples/agent", tmp_path / "example")
    output("cmake", "-S", example, "-B", example / "build", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    output("cmake", "--build", example / "build")
    config = example / "agent.toml"
    config.write_text(config.read_text().replace("http://127.0.0.1:8080/v1", model.url))

    model.script(call("close_valve"), say("Closed."))
    first = output(example / "build/valve", config, "Shut it.")
    assert first == f"closing the valve, with the key {agent.log(config, kind='calling')[0]['id']}\nClosed.\n"
    assert output(example / "build/valve", config, "Shut it.") == "Closed.\n"
