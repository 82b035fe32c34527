"""Plays episodes: the policy's turns in one batch, and their commands side by side in sandboxes."""

import collections
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

from tercet.rl._client import Address, Client, Outcome, SandboxError
from tercet.rl._episode import Episode, Message, Policy, Reply, command_of
from tercet.rl._judge import judge
from tercet.rl._server import server
from tercet.rl._task import Machine, Task
from tercet.rl._workspace import OwnFork, Reader, SetupError, SharedForks, Workspace, prepare

_WAITING_PER_FAILING = 20  # so a set-up that always fails takes a twentieth of the time at most

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclasses.dataclass
class _Play:
    episode: Episode
    prepared: str
    workspace: Workspace


class Environment:
    """Uses the server that E2B_API_URL names, or else starts one. Close it, or use it in a `with`."""

    def __init__(self, *, parallel: int | None = None, retries: int = 2, _address: Address | None = None) -> None:
        """At most `parallel` commands run at once. A step whose sandbox fails is repeated up to `retries` times."""
        self._parallel = len(os.sched_getaffinity(0)) if parallel is None else parallel
        if self._parallel < 1 or retries < 0:
            raise ValueError(f"parallel must be positive and retries not negative, not {parallel} and {retries}")
        self._retries = retries
        self._prepared: dict[Machine, str] = {}
        self._failed_setups: dict[Machine, tuple[str, float]] = {}
        self._shared: dict[str, SharedForks] = {}
        self._seconds = collections.defaultdict[str, float](float)
        with contextlib.ExitStack() as stack:
            self._client = Client(_address or stack.enter_context(server(outbound=True)))
            stack.callback(self._client.close)
            self._client.check_access()
            stack.callback(self._forget_machines)
            self._threads = stack.enter_context(futures.ThreadPoolExecutor(self._parallel))
            self._resources = stack.pop_all()

    def __enter__(self) -> "Environment":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Removes every sandbox and snapshot that it made."""
        self._resources.close()

    def rollout(self, policy: Policy, tasks: Sequence[Task], *, group: int = 1) -> list[list[Episode]]:
        """Plays each task `group` times from the same prepared machine, and returns the episodes by task."""
        if group < 1:
            raise ValueError(f"group must be positive, not {group}")
        groups = [
            [Episode(task, [{"role": "user", "content": task.instruction}]) for _ in range(group)] for task in tasks
        ]
        with self._timed("prepare"):
            plays = self._begin([episode for episodes in groups for episode in episodes])
        try:
            active = plays
            while active:
                with self._timed("generate"):
                    replies = policy.act([play.episode for play in active])
                if len(replies) != len(active):
                    raise ValueError(f"the policy gave {len(replies)} replies for {len(active)} episodes")
                with self._timed("commands"):
                    goes_on = self._each(lambda pair: self._take_turn(*pair), zip(active, replies, strict=True))
                active = [play for play, more in zip(active, goes_on, strict=True) if more]
            with self._timed("judge"):
                self._each(self._judge, [play for play in plays if play.episode.failure is None])
        finally:
            with self._timed("commands"):
                self._each(lambda play: play.workspace.close(), plays)
        return groups

    def _begin(self, episodes: Sequence[Episode]) -> list[_Play]:
        machines = list({episode.task.machine for episode in episodes} - self._prepared.keys())
        failures = dict(zip(machines, self._each(self._prepare, machines), strict=True))
        plays, earlier, self._shared = list[_Play](), self._shared, {}
        for episode in episodes:
            task = episode.task
            prepared = self._prepared.get(task.machine)
            if prepared is None:
                episode.failure = failures[task.machine]
            elif task.machine.read_only:
                if prepared not in self._shared:
                    self._shared[prepared] = earlier.get(prepared) or SharedForks(self._client, prepared)
                plays.append(_Play(episode, prepared, Reader(self._shared[prepared], task)))
            else:
                plays.append(_Play(episode, prepared, OwnFork(self._client, task, prepared)))
        self._each(SharedForks.close, [forks for prepared, forks in earlier.items() if prepared not in self._shared])
        return plays

    def _prepare(self, machine: Machine) -> str | None:
        """Returns why it failed."""
        start = time.monotonic()
        failure, next_try = self._failed_setups.get(machine, (None, start))
        if start < next_try:
            return failure
        try:
            final = () if machine.needs_network else SetupError  # a download may work the next time
            self._prepared[machine] = self._retried(lambda: prepare(self._client, machine), final=final)
        except SandboxError as error:
            failure, now = f"the task could not be prepared: {error}", time.monotonic()
            if isinstance(error, SetupError):
                self._failed_setups[machine] = failure, now + _WAITING_PER_FAILING * (now - start)
            return failure
        return None

    def _take_turn(self, play: _Play, reply: Reply) -> bool:
        """Returns whether the episode goes on."""
        episode, task = play.episode, play.episode.task
        episode.replies.append(reply)
        if reply.failure is not None:
            episode.failure = reply.failure
            return False
        calls = [
            {**call, "id": call.get("id") or f"call_{len(episode.replies)}_{index}"}
            for index, call in enumerate(reply.message.get("tool_calls") or ())
        ]
        episode.messages.append({**reply.message, "role": "assistant"} | ({"tool_calls": calls} if calls else {}))
        is_last = len(episode.replies) >= task.max_turns
        if is_last and task.check is None:  # nothing would see the commands' effects
            return False
        with _masking(episode):
            for call in calls:
                episode.messages.append({"role": "tool", "tool_call_id": call["id"], "content": self._call(play, call)})
        return bool(calls) and not is_last and episode.failure is None

    def _call(self, play: _Play, call: Message) -> str:
        try:
            command = command_of(call).encode(errors="replace").decode()
        except ValueError as error:
            return f"[error: {error}]"
        before = play.workspace.snapshot
        outcome = self._retried(lambda: play.workspace.run(command), play.episode)
        play.episode.commands += 1
        play.episode.snapshots += play.workspace.snapshot != before
        return _observation(outcome)

    def _judge(self, play: _Play) -> None:
        episode, last = play.episode, play.episode.replies[-1].message
        reply = "" if last.get("tool_calls") else last.get("content") or ""
        with _masking(episode):
            episode.reward, episode.verdict = self._retried(
                lambda: judge(self._client, episode.task, play.prepared, play.workspace.snapshot, reply), episode
            )

    def _retried(
        self,
        step: Callable[[], _Result],
        episode: Episode | None = None,
        final: type[SandboxError] | tuple[()] = (),
    ) -> _Result:
        for attempt in range(self._retries):
            try:
                return step()
            except SandboxError as error:
                if self._client.is_interrupted or isinstance(error, final):
                    raise
            if episode:
                episode.retries += 1
            time.sleep(min(attempt, 5))  # a server may be restarting
        return step()

    def _each(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Even when interrupted, it returns only once no thread uses a sandbox."""
        jobs = [self._threads.submit(work, item) for item in items]
        try:
            return [job.result() for job in jobs]
        except BaseException:
            begun = [job for job in jobs if not job.cancel()]
            with self._client.interrupted():
                futures.wait(begun)
            raise

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - start

    def _forget_machines(self) -> None:
        while self._shared:
            self._shared.popitem()[1].close()
        while self._prepared:
            self._client.discard(self._prepared.popitem()[1])


@contextlib.contextmanager
def _masking(episode: Episode) -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        episode.failure = str(error)


def _observation(outcome: Outcome) -> str:
    ending = {0: "", None: "[ran out of time]"}.get(outcome.status, f"[exit status {outcome.status}]")
    return "\n".join(filter(None, (outcome.output.rstrip("\n"), ending)))
