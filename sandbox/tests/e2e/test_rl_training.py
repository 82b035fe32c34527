"""`tercet rl` and `tercet bench rl`, with real guests. This folder's namespace has no route out, which Ray needs here:
it looks for clouds' metadata servers."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import eventually

from tercet import cli

slow = pytest.mark.skipif(
    not os.environ.get("TERCET_SLOW_TESTS"), reason="it boots a server of its own; set TERCET_SLOW_TESTS=1"
)
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray, an optional extra, is not installed")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has learned by heart to run `echo a >x` or `echo b >x`, as often each, and then to stop."""
    import torch

    from tercet.model import LanguageModel, preset, save
    from tercet.rl import Reply
    from tercet.train import chat
    from tercet.train.tokenizer import ByteTokenizer

    def conversation(letter):
        call = Reply.command(f"echo {letter} >x").message
        call["tool_calls"][0]["id"] = "call"
        output = {"role": "tool", "tool_call_id": "call", "content": ""}
        return chat.encode(
            ByteTokenizer(), [{"role": "user", "content": "Go"}, call, output, Reply.answer("").message]
        )[0]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    made = LanguageModel(preset("tiny", width=32, layers=1, kda_heads=1, experts=0))
    tokens, optimizer = torch.tensor([*map(conversation, "ab")]), torch.optim.Adam(made.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(made(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
    made.head.weight.data *= 2  # so that it never strays
    yield save(made, tmp_path_factory.mktemp("model")).parent
    torch.set_num_threads(threads)


@pytest.mark.parametrize("flags", [[], pytest.param(["--ray"], marks=needs_ray)], ids=["here", "on Ray"])
def test_rl_learns_from_episodes_in_microvms_and_writes_its_run(server, model, tmp_path, monkeypatch, flags):
    from tercet.model import load

    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("task").mkdir()
    Path("task/task.toml").write_text('version = 1\ninstruction = "Go"\nshell = "/bin/sh"\nmax_turns = 2')
    Path("task/check.sh").write_text('read -r letter <x; [ "$letter" = a ]')
    sizes = ["--steps", "2" if flags else "1", "--batch-size", "2" if flags else "1", "--group", "4"]
    assert cli.main(["rl", str(model), "--tasks", "task", "--heldout", "task", "--device", "cpu", *sizes, *flags]) == 0

    run = Path("runs/latest")
    summary = json.loads((run / "summary.json").read_text())
    episodes = [json.loads(line) for line in (run / "episodes.jsonl").read_text().splitlines()]
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert summary["episodes"] == summary["full_cycle_episodes"] == len(episodes) == (18 if flags else 6)
    assert all(episode["reward"] == ("echo a" in json.dumps(episode["messages"])) for episode in episodes)
    assert [summary[f"heldout_success_{when}"] for when in ("before", "after")] == [
        episodes[i]["reward"] for i in (0, -1)
    ]
    assert max(step["logprob_gap"] for step in metrics) < 1e-5  # so Ray's workers had the newest weights
    assert not load(run).head.weight.equal(load(model).head.weight)
    assert "Held-out success was" in (run / "report.html").read_text()


@slow
def test_an_environments_own_server_does_not_outlive_a_killed_program(tmp_path):
    program = (
        "import os, tercet.rl; kept = tercet.rl.Environment(); print(os.listdir(os.environ['TMPDIR'])); os._exit(1)"
    )
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-uc", program], env=variables, capture_output=True, text=True, check=False)
    assert "tercet-sandboxes-" in ended.stdout, ended.stderr
    eventually(lambda: not any(tmp_path.iterdir()))


@slow
def test_the_benchmark_prints_its_rates(capsys):
    assert cli.main(["bench", "rl", "--setup", "0.1", "--group", "1", "--groups", "2"]) == 0
    assert capsys.readouterr().out.count("rollouts a minute") == 4
