"""Where an episode's commands run: in a fork of its own, or in one that read-only episodes share."""

import contextlib
import itertools
import threading
import time
from typing import Protocol

from tercet.rl._client import Client, Outcome, RefusedError, Sandbox, SandboxError
from tercet.rl._task import Machine, Task

_SHARED_LIFETIME_S = 3600
_KILLING_S = 60
_READERS = range(20_000, 60_000)  # user ids
# /run stays writable for the guest's agent. System V's objects and message queues would outlive their commands.
_SEAL = """
chmod -R o-w /run
for limit in kernel/shmmni kernel/msgmni fs/mqueue/queues_max; do echo 0 >/proc/sys/$limit; done
echo 0 0 0 0 >/proc/sys/kernel/sem
while read -r _ place kind _; do
  case $kind in overlay | ext4 | tmpfs | mqueue) [ "$place" = /run ] || mount -o remount,bind,ro "$place" ;; esac
done </proc/mounts
"""
_LEAVE_NO_PROCESS = "trap 'kill -9 -1 2>/dev/null' EXIT; "


class SetupError(SandboxError):
    """A healthy sandbox ran the set-up, and it failed."""


def prepare(client: Client, machine: Machine) -> str:
    """Returns a snapshot of the machine after its set-up."""
    sandbox = client.create(machine.image, machine.setup_timeout, network=machine.needs_network)
    try:
        client.make_folder(sandbox, machine.workdir, machine.user)
        client.upload(sandbox, machine.workdir, machine.files, machine.user)
        # Even with no set-up, a missing shell or user should fail here, and not as the policy's command.
        steps = [("setup.sh", machine.setup or ":", machine.user)]
        if machine.read_only:
            steps.append(("making the files read-only", _SEAL, "0:0"))
        for name, script, user in steps:
            output, status, _ = client.run(
                sandbox,
                [machine.shell, "-ec", script],
                user=user,
                folder=machine.workdir,
                timeout=machine.setup_timeout,
            )
            if status != 0:
                how = "ran out of time" if status is None else f"ended with status {status}"
                raise SetupError(f"{name} {how}: {output.strip()}")
        return _pause_and_snapshot(client, sandbox)
    finally:
        client.discard(sandbox)


class Workspace(Protocol):
    snapshot: str
    """The state after the last command that finished."""

    def run(self, command: str) -> Outcome:
        """After a SandboxError the command has had no effect, and may be run again."""

    def close(self) -> None: ...


class OwnFork:
    """Between commands it is a snapshot, and a paused sandbox in the same state unless the last one failed."""

    def __init__(self, client: Client, task: Task, prepared: str) -> None:
        self._client, self._task, self._prepared = client, task, prepared
        self.snapshot = prepared
        self._paused: Sandbox | None = None

    def run(self, command: str) -> Outcome:
        client, task = self._client, self._task
        sandbox, self._paused = self._paused, None
        try:
            if sandbox is None:
                sandbox = client.create(self.snapshot, task.command_timeout, network=task.machine.network == "always")
            else:
                client.resume(sandbox, task.command_timeout)
            outcome = _run(client, sandbox, task, command, task.machine.user)
            if outcome.status is None and outcome.pid:  # the timeout has ended only the shell
                with contextlib.suppress(RefusedError):
                    end_group = [task.machine.shell, "-c", f"kill -9 -{outcome.pid}"]
                    client.run(sandbox, end_group, user="0:0", folder="/", timeout=_KILLING_S)
            snapshot = _pause_and_snapshot(client, sandbox)
        except BaseException:
            client.discard(sandbox)
            raise
        self._move_to(snapshot)
        self._paused = sandbox
        return outcome

    def close(self) -> None:
        self._client.discard(self._paused)
        self._paused = None
        self._move_to(self._prepared)

    def _move_to(self, snapshot: str) -> None:
        if self.snapshot != self._prepared:
            self._client.discard(self.snapshot)
        self.snapshot = snapshot


class SharedForks:
    """Forks of a read-only machine. Each runs one command at a time, as a new user, so no episode affects another."""

    def __init__(self, client: Client, prepared: str) -> None:
        self._client, self.prepared = client, prepared
        self._idle: list[tuple[Sandbox, float]] = []
        self._lock = threading.Lock()
        self._readers = itertools.cycle(_READERS)

    def run(self, task: Task, command: str) -> Outcome:
        with self._lock:
            reader, idle = next(self._readers), self._idle.pop() if self._idle else None
        if idle and idle[1] < time.monotonic() + task.command_timeout:
            self._client.discard(idle[0])
            idle = None
        lifetime = _SHARED_LIFETIME_S + task.command_timeout
        sandbox, expiry = idle or (
            self._client.create(self.prepared, lifetime, network=task.machine.network == "always"),
            time.monotonic() + lifetime,
        )
        is_sound = False
        try:
            outcome = _run(self._client, sandbox, task, _LEAVE_NO_PROCESS + command, f"{reader}:{reader}")
            is_sound = outcome.status is not None and outcome.status <= 128  # a killed shell leaves its children
            return outcome
        finally:
            if is_sound:
                self._idle.append((sandbox, expiry))
            else:
                self._client.discard(sandbox)

    def close(self) -> None:
        while self._idle:
            self._client.discard(self._idle.pop()[0])


class Reader:
    """An episode's use of shared forks."""

    def __init__(self, forks: SharedForks, task: Task) -> None:
        self._forks, self._task, self.snapshot = forks, task, forks.prepared

    def run(self, command: str) -> Outcome:
        return self._forks.run(self._task, command)

    def close(self) -> None:
        """The forks stay, for other episodes."""


def _run(client: Client, sandbox: Sandbox, task: Task, command: str, user: str | None) -> Outcome:
    machine = task.machine
    try:
        return client.run(
            sandbox,
            [machine.shell, "-c", "--", command],
            user=user,
            folder=machine.workdir,
            timeout=task.command_timeout,
            output_limit=task.output_limit,
        )
    except RefusedError as error:  # the command cannot be passed, or an earlier one removed the shell or the folder
        return Outcome(str(error), 126)


def _pause_and_snapshot(client: Client, sandbox: Sandbox) -> str:
    """In this order the guest is saved once: a paused sandbox's snapshot only names what the pause stored."""
    client.pause(sandbox)
    snapshot = client.snapshot(sandbox)
    try:
        client.require_no_crash(sandbox)
    except BaseException:
        client.discard(snapshot)
        raise
    return snapshot
