"""`tercet bench rl`: rollouts a minute when a task is prepared once and forked, and when each prepares it anew."""

import argparse
import dataclasses
import os
import time
from collections.abc import Sequence

from tercet.rl._environment import Environment
from tercet.rl._scripted import Oracle
from tercet.rl._server import server
from tercet.rl._task import Machine, Task

_SOLUTION, _CHECK = "cp built answer", "test -s answer"


def run(arguments: argparse.Namespace) -> int:
    group, groups, parallel = arguments.group, arguments.groups, len(os.sched_getaffinity(0))
    work = f"timeout {arguments.setup:f} sh -c 'while :; do :; done' || true"  # it keeps a core busy, as a build does
    machine = Machine(shell="/bin/sh", network="none", setup=f"{work}; echo 1 >built")
    task = Task(name="benchmark", instruction="", machine=machine, solution=_SOLUTION, check=_CHECK)
    print(f"{groups} groups of {group}, {parallel} at once; a set-up of {arguments.setup:g} s, a command and a check")
    with server(outbound=False) as address, Environment(parallel=parallel, _address=address) as environment:
        _play(environment, dataclasses.replace(task, machine=dataclasses.replace(machine, setup="echo 1 >built")), 2)
        forked = [_play(environment, task, group) for _ in range(groups)]
        anew = [_play_anew(environment, task, group)]
    rates = {
        "prepared anew for each rollout": _rate(anew, group),
        "prepared for one group, and forked": _rate(forked[:1], group),
        f"prepared for {groups} groups, and forked": _rate(forked, group),
    }
    for label, rate in rates.items():
        print(f"{label:<40}{rate:7.1f} rollouts a minute{rate / _rate(anew, group):6.1f}x")
    return 0


def _rate(seconds: Sequence[float], group: int) -> float:
    return 60 * group * len(seconds) / sum(seconds)


def _play(environment: Environment, task: Task, group: int) -> float:
    start = time.perf_counter()
    for episode in environment.rollout(Oracle(), [task], group=group)[0]:
        if episode.reward != 1:
            raise OSError(f"a rollout failed: {episode.failure or episode.verdict}")
    return time.perf_counter() - start


def _play_anew(environment: Environment, task: Task, group: int) -> float:
    """As a framework without snapshots does: one sandbox for set-up, command and check, with no pause and no fork."""
    client, machine = environment._client, task.machine

    def play(_: int) -> None:
        sandbox = client.create(machine.image, machine.setup_timeout, network=False)
        try:
            for script in machine.setup or "", _SOLUTION, _CHECK:
                outcome = client.run(sandbox, [machine.shell, "-ec", script], user=None, folder="/tmp", timeout=900)
                if outcome.status != 0:
                    raise OSError(f"a rollout failed: {outcome.output}")
        finally:
            client.discard(sandbox)

    start = time.perf_counter()
    environment._each(play, range(group))
    return time.perf_counter() - start
