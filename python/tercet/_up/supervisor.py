"""Keeps one server running on each host of a Ray cluster."""

import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tercet._up import guard, keeper

LONGEST_BACK_OFF_S = 60
STEADY_AFTER_S = 60
MOST_FAILED_FIRST_STARTS = 3


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def back_off(failures: int) -> int:
    """The first restart is at once, so that it adopts the guests before their lease ends."""
    return 0 if failures <= 1 else min(1 << (failures - 2), LONGEST_BACK_OFF_S)


class Member:
    """One node's server. No method waits, so a node that hangs holds up no other."""

    def __init__(self, node_id: str, host: str, command: list[str], environment: dict[str, str]) -> None:
        self.node_id, self.host = node_id, host
        self.variables: dict[str, str] = {}  # while it is ready
        self.running = False
        self.failures = 0
        self.ending = ""
        self._order = command, environment
        self._actor: Any = None
        self._answer: Any = None
        self._start_at = 0.0
        self._ready_at = 0.0

    def step(self, stopping: bool) -> None:
        if self._answer is not None:
            if not ray.wait([self._answer], timeout=0)[0]:
                return
            self._take(self._collect(), stopping)
        if self.running:
            self._answer = (self._actor.stop if stopping else self._actor.report).remote()
        elif not stopping and time.monotonic() >= self._start_at:
            self._start()

    def _start(self) -> None:
        if self._actor is None:
            place = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
            actor_class: Any = ray.remote(keeper.Keeper)
            self._actor = actor_class.options(num_cpus=0, scheduling_strategy=place).remote(inspect.getsource(guard))
        self._answer = self._actor.start.remote(*self._order)
        self.running = True

    def _collect(self) -> dict[str, Any]:
        answer, self._answer = self._answer, None
        try:
            report: dict[str, Any] = ray.get(answer)
        except ray.exceptions.ActorUnavailableError:
            return {"lines": []}  # the network's fault, so far
        except ray.exceptions.RayError as error:
            self._actor = None  # which ends it, and so the server, if they live
            return {"lines": str(error).splitlines(), "ending": "Ray lost its worker"}
        return report

    def _take(self, report: dict[str, Any], stopping: bool) -> None:
        for line in report["lines"]:
            say(f"{self.host}: {line}")
        if "variables" in report and not self.variables:
            self.variables, self._ready_at = report["variables"], time.monotonic()
            say(f"{self.host}: ready at {self.variables['E2B_API_URL']}")
        if "ending" not in report:
            return
        was_steady = self.variables and time.monotonic() - self._ready_at >= STEADY_AFTER_S
        self.failures = 1 if was_steady else self.failures + 1
        self.running, self.variables, self.ending = False, {}, report["ending"]
        self._start_at = time.monotonic() + back_off(self.failures)
        plan = "" if stopping else f"; starting it again in {back_off(self.failures)} s"
        say(f"{self.host}: stopped ({self.ending or 'all is saved'}){plan}")


class Supervisor:
    def __init__(self, command_for: Callable[[str], list[str]], environment: dict[str, str], resource: str) -> None:
        ray.cloudpickle.register_pickle_by_value(keeper)
        self.stopping = False
        self._command_for, self._environment, self._resource = command_for, environment, resource
        self._members: dict[str, Member] = {}

    def run(self, announce: Callable[[dict[str, str]], None]) -> bool:
        """Until `stopping` is set and every server has stopped. False if one could not save all."""
        announced = False
        self._follow_nodes()
        if not self._members:
            say(f"waiting for a node that has the resource {self._resource}")
        while not self.stopping:
            self._step()
            members = self._members.values()
            if not announced and (ready := [member for member in members if member.variables]):
                announce(ready[0].variables)
                announced = True
            if not announced and members and all(member.failures >= MOST_FAILED_FIRST_STARTS for member in members):
                raise ChildProcessError("no member could be started; the reasons are above")

        say("stopping: each member saves its sandboxes, which can take minutes. A second signal stops the waiting")
        saving = [member for member in self._members.values() if member.running]
        while any(member.running for member in self._members.values()):
            self._step()
        return not any(member.running or member.ending for member in saving)

    def _step(self) -> None:
        time.sleep(0.5)
        self._follow_nodes()
        for member in self._members.values():
            member.step(self.stopping)

    def _follow_nodes(self) -> None:
        """Nodes at one address share a host, and so a member."""
        hosts = {
            node["NodeID"]: node["NodeManagerAddress"]
            for node in ray.nodes()
            if node["Alive"] and (not self._resource or self._resource in node["Resources"])
        }
        for member in [member for member in self._members.values() if member.node_id not in hosts]:
            say(f"{member.host}: the node has left the cluster")
            del self._members[member.host]
        for node_id, host in hosts.items():
            if host not in self._members and not self.stopping:
                self._members[host] = Member(node_id, host, self._command_for(host), self._environment)
