"""`tercet rl`: evaluate, take GRPO steps, evaluate again."""

import collections
import contextlib
import dataclasses
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from tqdm import tqdm

from tercet.model import save
from tercet.rl._client import SandboxError
from tercet.rl._environment import Environment
from tercet.rl._episode import Episode
from tercet.rl._grpo import Grpo, advantages
from tercet.rl._ray_rollouts import import_ray, ray_rollouts
from tercet.rl._rollouts import LocalRollouts, Rollouts
from tercet.rl._server import server
from tercet.rl._task import Machine, Task
from tercet.rl._tercet_policy import TercetPolicy
from tercet.train.run_folder import METRICS
from tercet.train.tokenizer import is_for_chat

EPISODES = "episodes.jsonl"
VERSION = 1

_SAVE_INTERVAL_S = 60
_EVALUATED_AT_ONCE = 256
_MOST_EMPTY_STEPS = 3
_STEPS_WITHOUT_SIGNAL = 5
_MOST_NOTES = 20
_SAMPLES = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Each is the flag of its name in docs/rl.md."""

    steps: int = 200
    batch_size: int = 8
    group: int = 8
    learning_rate: float = 1e-4
    kl: float = 0.1
    max_tokens: int = 256
    heldout_samples: int = 1
    seed: int = 0
    shuffle_rewards: bool = False
    parallel: int | None = None
    ray: int | None = None


def train(
    base: Path,
    tasks: Sequence[Task],
    heldout: Sequence[Task],
    out: Path,
    options: Options,
    device: torch.device,
    summary: dict[str, Any],
) -> None:
    """Writes the model, metrics and episodes to `out`, and adds to `summary` what it measured, even if it stops."""
    policy = TercetPolicy(base, max_tokens=options.max_tokens, device=device)
    if not is_for_chat(base):
        _note(f"the model in {base} is not fine-tuned, so it may never call the tool; see tercet finetune")
    asked = {task.instruction for task in heldout}
    trained_on = {(task.instruction, task.machine) for task in tasks if task.instruction in asked}
    if seen := len(trained_on) and sum((task.instruction, task.machine) in trained_on for task in heldout):
        _note(f"{seen:,} of the {len(heldout):,} held-out tasks are also trained on")
    start = time.perf_counter()
    with _rollouts(policy, base, [*tasks, *heldout], options) as rollouts:
        out.mkdir(parents=True, exist_ok=True)
        with (out / METRICS).open("w", buffering=1) as metrics, (out / EPISODES).open("w") as episodes:
            run = _Run(policy, rollouts, options, out, episodes)
            run.seconds["prepare"] += time.perf_counter() - start
            before, after, stopped = run.evaluate(heldout, "before"), [], None
            try:
                run.improve(tasks, metrics)
                after = run.evaluate(heldout, "after")
            except BaseException as error:
                stopped = str(error) if isinstance(error, Exception) else "it was interrupted"
                raise
            finally:
                summary |= _summarize(heldout, before, after, options) | run.counts
                summary |= {"stopped": stopped, "seconds": summary.get("seconds", {}) | run.seconds}


def _summarize(
    heldout: Sequence[Task], before: Sequence[Episode], after: Sequence[Episode], options: Options
) -> dict[str, Any]:
    return {
        "heldout_success_before": _success(before),
        "heldout_success_after": _success(after),
        "heldout_by_kind": {
            kind: {"before": _success(before, kind), "after": _success(after, kind)}
            for kind in dict.fromkeys(task.kind for task in heldout if task.kind)
        },
        "heldout_episodes": len(before),
        "heldout_masked": {
            when: sum(episode.reward is None for episode in episodes)
            for when, episodes in (("before", before), ("after", after))
        },
        "options": dataclasses.asdict(options),
        "samples": [
            {"before": _record(before[index]), "after": _record(after[index])}
            for index in range(0, len(after), options.heldout_samples)[:_SAMPLES]
        ],
    }


@contextlib.contextmanager
def _rollouts(policy: TercetPolicy, base: Path, tasks: Sequence[Task], options: Options) -> Iterator[Rollouts]:
    if options.ray:
        import_ray()  # before anything slow
    with server(outbound=any(task.machine.needs_network for task in tasks)) as address:
        if options.ray:
            with ray_rollouts(policy, base, tasks, address, options.ray, options.parallel) as rollouts:
                yield rollouts
        else:
            with Environment(parallel=options.parallel, _address=address) as environment:
                yield LocalRollouts(environment, policy)


class _Run:
    def __init__(self, policy: TercetPolicy, rollouts: Rollouts, options: Options, out: Path, log: IO[str]) -> None:
        self._policy, self._rollouts, self._options, self._out, self._log = policy, rollouts, options, out, log
        self._told: set[str] = set()
        self.seconds = collections.defaultdict[str, float](float)
        self._met: set[Machine] = set()
        self.counts = dict.fromkeys(
            ("rl_steps", "episodes", "full_cycle_episodes", "masked_episodes", "commands", "retries"), 0
        )

    def evaluate(self, tasks: Sequence[Task], when: str) -> list[Episode]:
        if not tasks:
            return []
        print(f"Evaluating on {len(tasks):,} held-out tasks", flush=True)
        samples, episodes = self._options.heldout_samples, list[Episode]()
        at_once = max(1, _EVALUATED_AT_ONCE // samples)
        for start in range(0, len(tasks), at_once):
            groups = self._play(tasks[start : start + at_once], samples, f"heldout {start}", when)
            episodes += itertools.chain(*groups)
        if (success := _success(episodes)) is None:
            raise SandboxError(f"every held-out episode was masked: {episodes[0].failure}")
        masked = sum(episode.reward is None for episode in episodes)
        without = f", without {masked:,} masked episodes" * (masked > 0)
        print(f"Held-out success {when} RL: {success:.3f}{without}", flush=True)
        return episodes

    def improve(self, tasks: Sequence[Task], metrics: IO[str]) -> None:
        try:
            self._take_steps(tasks, metrics)
        finally:
            if self.counts["rl_steps"]:
                self._save()

    def _take_steps(self, tasks: Sequence[Task], metrics: IO[str]) -> None:
        options = self._options
        grpo = Grpo(self._policy.model, options.learning_rate, options.kl)
        order, shuffler = _epochs(tasks, random.Random(options.seed)), random.Random(options.seed)
        empty_steps, rewards, save_due = 0, list[float](), 0.0
        with tqdm(range(1, options.steps + 1), unit="step", disable=None, dynamic_ncols=True) as steps:
            for step in steps:
                groups = self._play(list(itertools.islice(order, options.batch_size)), options.group, str(step), step)
                episodes = list(itertools.chain(*groups))
                scored = [episode.reward for episode in episodes if episode.reward is not None]
                empty_steps = 0 if scored else empty_steps + 1
                if empty_steps >= min(_MOST_EMPTY_STEPS, options.steps):
                    raise SandboxError(f"every episode of the last steps was masked: {episodes[0].failure}")

                start = time.perf_counter()
                learned = [[episode for episode in group if episode.reward is not None] for group in groups]
                scores = [advantages([episode.reward for episode in group]) for group in learned]
                for group_scores in scores if options.shuffle_rewards else ():
                    shuffler.shuffle(group_scores)
                update = grpo.step(list(itertools.chain(*learned)), list(itertools.chain(*scores)))
                self.counts["rl_steps"] = step
                self.seconds["update"] += time.perf_counter() - start
                if step == min(_STEPS_WITHOUT_SIGNAL, options.steps) and not grpo.has_learned:
                    _note(f"in no group so far did rewards differ, so nothing is learned; see {self._out / EPISODES}")

                reward = statistics.fmean(scored) if scored else None
                line = {"step": step, "reward": reward, "masked": len(episodes) - len(scored), **update}
                print(json.dumps(line | {"groups_with_spread": sum(map(any, scores))}), file=metrics)
                if time.monotonic() > save_due:
                    self._save()
                    save_due = time.monotonic() + _SAVE_INTERVAL_S
                rewards = [*rewards, *scored][-10 * len(episodes) :]
                status = f"reward {statistics.fmean(rewards or [0]):.2f}"
                steps.set_postfix_str(status, refresh=False)
                if steps.disable and (step == options.steps or step % max(1, options.steps // 20) == 0):
                    print(f"step {step}/{options.steps}: {status}", flush=True)

    def _save(self) -> None:
        self._policy._tokenizer.save(self._out, chat=True)
        save(self._policy.model, self._out, overwrite=True)

    def _play(self, tasks: Sequence[Task], group: int, purpose: str, step: int | str) -> list[list[Episode]]:
        seed = random.Random(f"{self._options.seed} {purpose}").getrandbits(40)
        for task in tasks:
            if task.machine.setup and task.machine not in self._met and len(self._met) < _MOST_NOTES:
                self._met.add(task.machine)
                tqdm.write(f"Preparing {task.name}")
        groups, seconds = self._rollouts.play(tasks, group, seed)
        for phase, spent in seconds.items():
            self.seconds[phase] += spent
        for episode in itertools.chain(*groups):
            print(json.dumps({"version": VERSION, "step": step, **_record(episode)}), file=self._log)
            self.counts["episodes"] += 1
            self.counts["masked_episodes"] += episode.failure is not None
            self.counts["commands"] += episode.commands
            self.counts["retries"] += episode.retries
            if episode.snapshots and episode.task.check and episode.failure is None:
                self.counts["full_cycle_episodes"] += 1
            if episode.failure and episode.failure not in self._told and len(self._told) < _MOST_NOTES:
                self._told.add(episode.failure)
                _note(f"masked an episode of {episode.task.name}: {episode.failure}")
        self._log.flush()
        return groups


def _note(text: str) -> None:
    tqdm.write(f"tercet: {text}", sys.stderr)


def _epochs(tasks: Sequence[Task], rng: random.Random) -> Iterator[Task]:
    while True:
        yield from rng.sample(tasks, len(tasks))


def _success(episodes: Sequence[Episode], kind: str | None = None) -> float | None:
    rewards = [e.reward for e in episodes if e.reward is not None and kind in (None, e.task.kind)]
    return statistics.fmean(rewards) if rewards else None


def _record(episode: Episode) -> dict[str, Any]:
    fields = {name: getattr(episode, name) for name in ("reward", "failure", "verdict", "messages")}
    return {"task": episode.task.name, "kind": episode.task.kind, **fields}
