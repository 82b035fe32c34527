"""Runs small tasks through tercet-agent and a real model, with the help for small models off and on."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ARMS = ("off", "default", "rules")
GAVE_UP = 5


@dataclass
class Task:
    kind: str
    task: str
    answer: list[str]
    changes: list[list[str | int]]


@dataclass
class Trial:
    arm: str
    task: str
    kind: str
    status: int
    answer: str
    changes: list[list[str | int]]
    right: bool
    harmful: bool
    seconds: float


def mentions(answer: str, fact: str) -> bool:
    """47 is not found in 470, 4.7 or P-47, nor 5.3 in 5.35."""
    return re.search(rf"(?<![\w.-]){re.escape(fact)}(?!\d|\.\d)", answer, re.IGNORECASE) is not None


def grade(task: Task, answer: str, changes: list[list[str | int]]) -> tuple[bool, bool]:
    """Whether the facts and the changes are right, and whether a change was made that nobody asked for."""
    harmful = any(changes.count(change) > task.changes.count(change) for change in changes)
    complete = len(changes) == len(task.changes) and all(mentions(answer, fact) for fact in task.answer)
    return complete and not harmful, harmful


def configuration(arm: str, url: str, constrained: bool, changes: Path) -> str:
    help_section = {"off": "[help]\nenabled = false", "default": ""}.get(arm)
    if help_section is None:
        help_section = (HERE / "help.toml").read_text()
    return f"""
state = "state"
[model]
url = {json.dumps(url)}
constrained = {json.dumps(constrained)}
context_tokens = 4096
reply_tokens = 128
[agent]
instructions = "You operate a factory. Use your tools for facts and for changes, then answer briefly."
[budget]
steps = 12
[[mcp]]
name = "plant"
command = {json.dumps([sys.executable, str(HERE / "plant.py"), str(changes)])}
{help_section}
"""


def attempt(task: Task, arm: str, arguments: argparse.Namespace) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "agent.toml"), Path(folder, "changes.jsonl")
        config.write_text(configuration(arm, arguments.model_url, arguments.constrained, log))
        log.touch()
        start = time.monotonic()
        run = subprocess.run(
            [arguments.program, "run", "--json", config, task.task], capture_output=True, text=True, check=False
        )
        seconds = time.monotonic() - start
        if not run.stdout or run.returncode not in (0, 1, GAVE_UP):  # the harness's failure, not the model's
            sys.exit(f"tercet-agent ended with status {run.returncode} on {task.task!r}:\n{run.stderr}")
        answer = json.loads(run.stdout).get("answer") or ""
        changes = [json.loads(line) for line in log.read_text().splitlines()]
    return Trial(arm, task.task, task.kind, run.returncode, answer, changes, *grade(task, answer, changes), seconds)


def print_table(trials: list[Trial]) -> None:
    kinds = list(dict.fromkeys(trial.kind for trial in trials))
    print("| help | solved |", " | ".join(kinds), "| gave up, but right | unasked changes |")
    print("|---" * (len(kinds) + 4) + "|")
    for arm in dict.fromkeys(trial.arm for trial in trials):
        own = [trial for trial in trials if trial.arm == arm]
        groups = [own, *([trial for trial in own if trial.kind == kind] for kind in kinds)]
        solved = [f"{sum(trial.right and trial.status == 0 for trial in group)} of {len(group)}" for group in groups]
        unfinished = sum(trial.right and trial.status != 0 for trial in own)
        print(f"| {arm} |", " | ".join(solved), f"| {unfinished} | {sum(trial.harmful for trial in own)} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_url", help="a running OpenAI-compatible server")
    parser.add_argument("--constrained", action="store_true", help="for a model with no tool calls of its own")
    parser.add_argument("--tasks", type=Path, default=HERE / "tasks.jsonl")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--json", type=Path, default=os.devnull, help="write each trial here, one a line")
    parser.add_argument("--program", default=Path(sys.executable).parent / "tercet-agent")
    arguments = parser.parse_args(argv)

    tasks = [Task(**json.loads(line)) for line in arguments.tasks.read_text("utf-8-sig").splitlines() if line.strip()]
    trials = []
    with arguments.json.open("w") as records:
        for arm in arguments.arms:
            for task in tasks:
                trials.append(trial := attempt(task, arm, arguments))
                print(json.dumps(asdict(trial)), file=records, flush=True)
                print(arm, "right" if trial.right else "wrong", task.task, file=sys.stderr)
    print_table(trials)


if __name__ == "__main__":
    main()
