"""`tercet bench rl`: rollouts a minute when a task is prepared once and forked, and when each prepares it anew."""

import argparse
import itertools
import math
import os
import time

from tercet.rl._environment import Environment
from tercet.rl._scripted import Oracle
from tercet.rl._server import server
from tercet.rl._task import Machine, Task

_SOLUTION, _CHECK = "cp built answer", "test -s answer"


def run(arguments: argparse.Namespace) -> int:
    group, groups, parallel = arguments.group, arguments.groups, len(os.sched_getaffinity(0))
    work = f"timeout {arguments.setup:f} sh -c 'while :; do :; done' || true"  # it keeps a core busy, as a build does
    alone, *others = (_task(f"{work}; echo {number} >built") for number in range(1 + 2 * parallel))
    print(f"Groups of {group}, {parallel} at once; a set-up of {arguments.setup:g} s, a command and a check")
    print(f"Load average at the start: {os.getloadavg()[0]:.1f}")
    with server(outbound=False) as address, Environment(parallel=parallel, _address=address) as environment:
        _play(environment, [_task("echo 1 >built")], 2)
        turns = [_play(environment, [alone], group) for _ in range(groups)]
        rounds = math.ceil(group / parallel)  # whole ones, so that no core of the baseline is idle
        anew = rounds * parallel / _play_anew(environment, alone, rounds * parallel)
        rates = {
            "prepared anew for each rollout": anew,
            f"forked: {len(others)} new tasks, one group each": len(others) * group / _play(environment, others, group),
            "forked: one new task alone, one group": group / turns[0],
            f"forked: one new task alone, {groups} groups": groups * group / sum(turns),
        }
    for label, rate in rates.items():
        print(f"{label:<42}{60 * rate:7.1f} rollouts a minute{rate / anew:6.1f}x")
    return 0


def _task(setup: str) -> Task:
    machine = Machine(shell="/bin/sh", network="none", setup=setup)
    return Task(name="benchmark", instruction="", machine=machine, solution=_SOLUTION, check=_CHECK)


def _play(environment: Environment, tasks: list[Task], group: int) -> float:
    start = time.perf_counter()
    for episode in itertools.chain(*environment.rollout(Oracle(), tasks, group=group)):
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
