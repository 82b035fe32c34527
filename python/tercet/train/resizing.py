"""`tercet resize`: who works on a run, and what it is asked to change. Both pass through files in the run's folder.

Each kind of request has a file of its own, so that none is lost when two are made at once."""

import dataclasses
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tercet.ep._geometry import Geometry
from tercet.ep._planner import whole_shares
from tercet.train import files, run_folder
from tercet.train.logs import last_note
from tercet.train.processes import Process
from tercet.train.run_folder import LIVE

_VERSION = 1
_ROSTER = LIVE / "roster.json"
_RANKS, _EXPERTS, _SHARES = (LIVE / f"wanted-{name}.json" for name in ("ranks", "experts", "shares"))


class Member(NamedTuple):
    host: str
    worker: Process
    agent: Process | None
    device: str = "cpu"

    @classmethod
    def itself(cls, agent: Process | None, device: str) -> "Member":
        return cls(socket.gethostname(), Process.of(os.getpid()), agent, device)


@dataclasses.dataclass(frozen=True)
class Roster:
    """The first rank writes it whenever it changes."""

    members: Sequence[Member]
    launcher: Process | None  # if it can start more of them
    batch_size: int
    experts: int

    def write(self, directory: Path) -> None:
        (directory / LIVE).mkdir(exist_ok=True)
        files.write_versioned(directory / _ROSTER, _VERSION, dataclasses.asdict(self))

    @classmethod
    def read(cls, directory: Path) -> "Roster":
        names = [field.name for field in dataclasses.fields(cls)]
        fields = files.read_versioned(directory / _ROSTER, _VERSION, *names)
        try:
            members = [
                Member(host, Process(*own), its and Process(*its), *rest) for host, own, its, *rest in fields["members"]
            ]
            launcher = fields["launcher"] and Process(*fields["launcher"])
            return cls(members, launcher, *(fields[name] for name in names[2:]))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{directory / _ROSTER} is damaged: {error}") from error

    @property
    def has_ended(self) -> bool:
        """As far as this machine can tell."""
        first = self.members[0]
        return first.host == socket.gethostname() and not (self.launcher or first.agent or first.worker).is_alive


class Wishes(NamedTuple):
    ranks: int | None
    experts: int | None
    shares: tuple[int, ...]  # empty if they are equal


class Requests:
    """As the first rank and the launcher see them. A file that cannot be read must not end the run."""

    def __init__(self, directory: Path, launcher: Process | None) -> None:
        self._directory, self._launcher = directory, launcher
        self._seen: list[object] = [None] * 3

    def have_changed(self) -> bool:
        before, self._seen = self._seen, [run_folder.stamp(self._directory / n) for n in (_RANKS, _EXPERTS, _SHARES)]
        return before != self._seen

    def read(self, ranks: int) -> Wishes:
        shares = self._field(_SHARES, "shares", list) or []
        try:
            whole = whole_shares(shares or None, ranks)
        except (TypeError, ValueError) as error:
            last_note(f"the ranks have equal shares again: {error}")
            (self._directory / _SHARES).unlink(missing_ok=True)
            whole = ()
        return Wishes(self._ranks_in(_RANKS), self._field(_EXPERTS, "experts", int), whole)

    def take_ranks(self) -> int | None:
        """It is carried out once, so that a node which is lost later stays lost."""
        taken = LIVE / "taken-ranks.json"
        try:
            (self._directory / _RANKS).replace(self._directory / taken)
        except OSError:
            return None
        return self._ranks_in(taken)

    def _ranks_in(self, name: Path) -> int | None:
        is_ours = self._launcher is not None and self._field(name, "launcher", list) == list(self._launcher)
        return self._field(name, "ranks", int) if is_ours else None

    def _field(self, name: Path, key: str, kind: type) -> Any:
        try:
            value = files.read_versioned(self._directory / name, _VERSION, key)[key]
            if type(value) is not kind:
                raise ValueError(f"{self._directory / name} is damaged: {key} is {value!r:.40}")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as error:
            last_note(f"a request is ignored: {error}")
            return None
        return value


def run(directory: Path, ranks: int | None, experts: int | None, shares: Sequence[float] | None) -> None:
    roster = _running(directory)
    if ranks is None and experts is None and shares is None:
        _describe(directory, roster)
        return
    if ranks is not None:
        name, fields, change = _RANKS, _more_or_fewer_ranks(roster, ranks), f"{ranks} rank{'s' * (ranks > 1)}"
    elif experts is not None:
        name, fields, change = _EXPERTS, _more_experts(roster, experts), f"{experts} experts"
    else:
        whole = whole_shares(shares, len(roster.members))
        name, fields, change = _SHARES, {"shares": list(whole)}, "these shares" if whole else "equal shares"
    files.write_versioned(directory / name, _VERSION, fields)
    print(f"The run in {directory} goes on with {change} after its present step.")


def _running(directory: Path) -> Roster:
    if not (directory / run_folder.PLAN).is_file():
        raise FileNotFoundError(f"{directory} holds no run")
    if (directory / run_folder.SUMMARY).exists():
        raise ValueError(f"the run in {directory} is finished")
    if not (directory / _ROSTER).exists() or (roster := Roster.read(directory)).has_ended:
        raise ValueError(f"the run in {directory} is not taking steps: it has stopped, or is still reading its data")
    return roster


def _more_or_fewer_ranks(roster: Roster, ranks: int) -> dict[str, Any]:
    if roster.launcher is None:
        raise ValueError(
            "only an elastic run can start and end its ranks: one started with --ranks or --elastic, and on GPUs "
            "with --elastic. Under your own torchrun, start or stop a node"
        )
    if ranks > roster.batch_size:
        raise ValueError(f"a step has {roster.batch_size} examples to share out, so it cannot use {ranks} ranks")
    return {"ranks": ranks, "launcher": list(roster.launcher)}


def _more_experts(roster: Roster, experts: int) -> dict[str, Any]:
    if not roster.experts:
        raise ValueError("the run's model has no experts to add to")
    if experts <= roster.experts:
        raise ValueError(f"experts can only be added, and the model has {roster.experts}")
    Geometry.of(ranks=1, experts=experts, tokens=1, top_k=1, padding=1, tolerance=0.0)  # which knows the limit
    return {"experts": experts}


def _describe(directory: Path, roster: Roster) -> None:
    print(f"Step {run_folder.logged_steps(directory)}, with {roster.experts} experts\n")
    width = max(len("host"), *(len(member.host) for member in roster.members))
    print(f"rank  {'host':<{width}}  {'worker':>8}  {'agent':>8}  device")
    for rank, (host, worker, agent, device) in enumerate(roster.members):
        print(f"{rank:>4}  {host:<{width}}  {worker.pid:>8}  {agent.pid if agent else '-':>8}  {device}")
