"""Each rank's record of its steps: where it ran, when it finished, and an exact sum of its state before and after."""

import collections
import json
import os
import time

import torch

from tercet.train import loop
from tercet.train.ranks import expert_parameters


def keep(folder):
    step = loop.Trainer.step

    def replacement(trainer):
        before = _fingerprint(trainer)
        result = step(trainer)
        entry = {
            "round": os.environ["MASTER_PORT"],
            "ranks": int(os.environ["WORLD_SIZE"]),
            "step": result.step,
            "device": trainer.device.type,
            "experts": trainer.model.config.experts,
            "share": trainer.model.blocks[-1].experts.shares[0],
            "counters": sorted({int(state["step"]) for state in trainer.optimizer.state.values()}),
            "before": before,
            "after": _fingerprint(trainer),
            "time": time.time(),
        }
        with (folder / "journal").open("a") as file:
            file.write(json.dumps(entry) + "\n")
        return result

    loop.Trainer.step = replacement


def read(folder):
    """The steps that all ranks finished, in the order in which they did."""
    steps = collections.defaultdict(list)
    for entry in map(json.loads, (folder / "journal").read_text().splitlines()):
        steps[entry["round"], entry["step"]].append(entry)
    return [
        entries[-1] | {when: sum(entry[when] for entry in entries) for when in ("before", "after")}
        for entries in steps.values()
        if len(entries) == entries[0]["ranks"]
    ]


def _fingerprint(trainer):
    """The ranks' add up to the same on any number of them. A bit that flips, or an expert that moves, changes it."""
    model, total = trainer.model, 0
    spread = {id(parameter) for parameter in expert_parameters(model).values()}
    for place, owner in enumerate([*model.parameters(), *model.buffers()], 1):
        state = trainer.optimizer.state.get(owner, {})
        for kind, tensor in enumerate([owner.detach(), *(state[name] for name in loop.MOMENTS if state)], 1):
            bits = tensor.cpu().view(torch.int32)
            if id(owner) in spread:
                sums = zip(model.blocks[-1].experts.own_experts, bits.flatten(1).sum(1).tolist(), strict=True)
                total += place * kind * sum((expert + 1) * value for expert, value in sums)
            elif os.environ["RANK"] == "0":
                total += place * kind * int(bits.sum())
    return total
