"""`tercet loop`: pretrain on real text, fine-tune, improve by RL in microVMs, evaluate, and report."""

import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tercet.model import preset, save
from tercet.rl import _report, _training
from tercet.rl._client import SandboxError
from tercet.rl._episode import command_of
from tercet.rl._file_questions import write_family
from tercet.rl._task_folder import load_tasks
from tercet.rl._training import Options
from tercet.train import stages
from tercet.train.documents import standard_library_documents
from tercet.train.settings import Settings
from tercet.train.tokenizer import train_tokenizer

RL = Options(steps=120, learning_rate=3e-4, max_tokens=24)

_WRITING_SHARE = 30  # one task in this many writes, and so goes through the full cycle
_FROM_PRETRAINING = ("steps", "heldout_bits_per_byte", "baseline_bits_per_byte", "parameters", "expert_load")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    pretrain_steps: int = 200
    finetune_steps: int = 300
    heldout_tasks: int = 300
    vocab_size: int = 1024
    rl: Options = RL


def run(out: Path, plan: Plan, device: torch.device, documents: list[str] | None = None) -> dict[str, Any]:
    """Returns the summary. Its `rl_skipped` says why, if no sandbox would start."""
    start, seed = time.perf_counter(), plan.rl.seed
    print("== 1. Pretraining", flush=True)
    batch = 32
    write_family(
        out / "tasks",
        seed,
        _split(plan.rl.steps * plan.rl.batch_size),
        _split(plan.heldout_tasks),
        plan.finetune_steps * batch,
    )
    demonstrations = out / "tasks" / "demonstrations.jsonl"
    documents = documents or list(standard_library_documents())
    # A sample of both, so that the tasks' words are single tokens.
    tokenizer = train_tokenizer(itertools.chain(documents[::20], _texts(demonstrations)), plan.vocab_size)
    settings = Settings(steps=plan.pretrain_steps, seed=seed, model=preset("tiny"))
    pretrained = stages.pretrain(out / "pretrain", documents, settings, device=device, tokenizer=tokenizer)
    seconds = {"pretrain": time.perf_counter() - start}

    print("\n== 2. Fine-tuning on the form of tool calls, with random commands", flush=True)
    settings = Settings(steps=plan.finetune_steps, batch_size=batch, learning_rate=2e-3, seed=seed)
    finetuned = stages.finetune(out / "finetune", out / "pretrain", demonstrations, settings, device=device)
    seconds["finetune"] = time.perf_counter() - start - seconds["pretrain"]

    print("\n== 3. RL in microVMs. Their first use on a machine builds an image, which takes a minute", flush=True)
    summary: dict[str, Any] = {"heldout_success_before": None, "heldout_success_after": None, "rl_skipped": None}
    summary |= {name: pretrained.summary[name] for name in _FROM_PRETRAINING} | {"seconds": seconds}
    tasks, heldout = load_tasks(out / "tasks" / "train"), load_tasks(out / "tasks" / "heldout")
    try:
        _training.train(out / "finetune", tasks, heldout, out, plan.rl, device, summary)
    except (SandboxError, FileNotFoundError) as error:
        if summary.get("rl_steps"):  # they did run, and broke
            raise
        summary["rl_skipped"] = str(error)
        print(f"tercet: RL is skipped, since sandboxes cannot run here: {error}", file=sys.stderr)
        finetuned.tokenizer.save(out, chat=True)
        save(finetuned.model, out)
    finally:
        summary["total_seconds"] = time.perf_counter() - start
        if summary["rl_skipped"] or "rl_steps" in summary:
            _report.write(out, summary, device)
    return summary


def _split(count: int) -> tuple[int, int]:
    writing = max(1, count // _WRITING_SHARE)
    return max(1, count - writing), writing


def _texts(demonstrations: Path) -> Iterator[str]:
    """As the chat format encodes them: each alone."""
    with demonstrations.open() as lines:
        for line in lines:
            for message in json.loads(line)["messages"]:
                yield message["content"]
                for call in message.get("tool_calls", ()):
                    yield from (call["function"]["name"], "command", command_of(call))
