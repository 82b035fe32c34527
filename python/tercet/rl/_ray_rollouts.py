"""Rollouts on Ray. Each worker has a copy of the model and an environment, and all use one sandbox server."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch

from tercet.model import checkpoint
from tercet.rl._client import Address
from tercet.rl._environment import Environment
from tercet.rl._rollouts import LocalRollouts, Played
from tercet.rl._server import users_server
from tercet.rl._task import Task
from tercet.rl._tercet_policy import TercetPolicy
from tercet.train import tokenizer

_CLOSING_S = 120
_MODEL_FILES = (checkpoint.FILE_NAME, tokenizer.VOCABULARY, tokenizer.TOKENIZER)


def import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise ImportError("--ray needs Ray: pip install 'ray>=2.40'") from None
    return ray


class _Worker:
    def __init__(
        self, files: dict[str, bytes], max_tokens: int, tasks: list[Task], address: Address, parallel: int | None
    ) -> None:
        with tempfile.TemporaryDirectory() as folder:  # nodes need not share a disk
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            self._policy = TercetPolicy(folder, max_tokens=max_tokens)
        self._tasks = tasks
        self._environment = Environment(parallel=parallel, _address=address)

    def play(self, weights: bytes, indices: list[int], group: int, seed: int) -> Played:
        self._policy.model.load_state_dict(safetensors.torch.load(weights))
        played = LocalRollouts(self._environment, self._policy).play([self._tasks[i] for i in indices], group, seed)
        for episodes in played.groups:
            for episode in episodes:
                episode.task = Task(name="", instruction="")  # its files need not travel back
        return played

    def close(self) -> None:
        self._environment.close()


class RayRollouts:
    def __init__(self, policy: TercetPolicy, tasks: Sequence[Task], workers: Sequence[Any]) -> None:
        self._policy, self._workers = policy, workers
        self._indices = {id(task): index for index, task in enumerate(tasks)}

    def play(self, tasks: Sequence[Task], group: int, seed: int) -> Played:
        ray, count = import_ray(), len(self._workers)
        state = {name: tensor.cpu().contiguous() for name, tensor in self._policy.model.state_dict().items()}
        weights = ray.put(safetensors.torch.save(state))
        indices = [self._indices[id(task)] for task in tasks]
        jobs = [
            worker.play.remote(weights, indices[rank::count], group, seed * count + rank)
            for rank, worker in enumerate(self._workers)
        ]
        try:
            shares: list[Played] = ray.get(jobs)
        except ray.exceptions.RayError as error:
            raise OSError(f"a Ray worker failed: {error}") from error
        groups = [shares[index % count].groups[index // count] for index in range(len(tasks))]
        for task, episodes in zip(tasks, groups, strict=True):
            for episode in episodes:
                episode.task = task
        return Played(groups, max((share.seconds for share in shares), key=lambda seconds: sum(seconds.values())))


@contextlib.contextmanager
def ray_rollouts(
    policy: TercetPolicy, folder: Path, tasks: Sequence[Task], address: Address, workers: int, parallel: int | None
) -> Iterator[RayRollouts]:
    """Joins the cluster that RAY_ADDRESS names, or else starts Ray on this machine."""
    ray = import_ray()
    if cluster := os.environ.get("RAY_ADDRESS"):
        ray.init(cluster, logging_level=logging.WARNING)
    else:
        ray.init("local", num_cpus=workers, include_dashboard=False, logging_level=logging.WARNING)
    try:
        if len(ray.nodes()) > 1 and users_server() is None:
            raise ValueError("on several nodes, set E2B_API_URL to a sandbox server that all of them can reach")
        if (cpus := ray.cluster_resources().get("CPU", 0)) < workers:
            raise ValueError(f"{workers} workers need a CPU each, and the Ray cluster has {cpus:g}")
        files = {name: (folder / name).read_bytes() for name in _MODEL_FILES if (folder / name).exists()}
        arguments = ray.put(files), policy._max_tokens, ray.put(list(tasks)), address, parallel
        actor = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=2)(_Worker)
        actors = [actor.remote(*arguments) for _ in range(workers)]
        try:
            yield RayRollouts(policy, tasks, actors)
        finally:
            ray.wait([actor.close.remote() for actor in actors], num_returns=workers, timeout=_CLOSING_S)
    finally:
        ray.shutdown()
