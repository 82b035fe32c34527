"""The ranks that work together, and how they agree on things while they set up.

Set-up goes through the process group's store. A collective could not say which rank is missing, and would wait as long
as the process group allows."""

import json
import os
import time
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tercet.ep import _errors
from tercet.ep._errors import CommunicationError, name_ranks
from tercet.ep._geometry import real_number

DEFAULT_TIMEOUT_S = 100.0

_LONGEST_TIMEOUT_S = 1e6
_LONGEST_PAUSE_S = 0.02


class Group:
    def __init__(self, process_group: dist.ProcessGroup | None, size: int | None, timeout: float | None) -> None:
        """Without a process group it is the default one; or this process alone, if there is none or `size` is 1."""
        self.timeout = _choose_timeout(timeout)
        self._process_group = process_group
        if process_group is None and (size == 1 or not (dist.is_available() and dist.is_initialized())):
            if size not in (None, 1):
                raise ValueError(f"{size} ranks need a process group: call torch.distributed.init_process_group first")
            self.rank, self.size = 0, 1
            self.members: tuple[int, ...] = ()
            return
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        if self.rank < 0:
            raise ValueError(f"this process, rank {dist.get_rank()}, is not in the group")
        self.members = tuple(dist.get_process_group_ranks(self.process_group))

    def __deepcopy__(self, _: object) -> "Group":
        return self

    @property
    def process_group(self) -> dist.ProcessGroup:
        group: dist.ProcessGroup | None = self._process_group or dist.group.WORLD
        if group is None:
            raise RuntimeError("the default process group is gone, or was never made")
        return group

    def store(self) -> c10d.Store:
        # torchrun's store outlives the workers that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.distributed_c10d._get_process_group_store(self.process_group)
        return c10d.PrefixStore(f"tercet-ep/{attempt}", store)

    def gather(self, step: str, value: Any) -> list[Any]:
        """Every rank's `value`, which JSON must be able to hold."""
        if self.size == 1:
            return [value]
        try:
            answers = self._exchange(step, json.dumps([step, value]))
        except dist.DistError as error:
            message = f"the process group's store, which rank 0 or torchrun serves, failed during {step}: {error}"
            raise CommunicationError(message) from error
        for rank, (their_step, _) in enumerate(answers):
            if their_step != step:
                raise CommunicationError(f"rank {rank} is at {their_step} while rank {self.rank} is at {step}", [rank])
        return [answer for _, answer in answers]

    def agree(self, step: str, **settings: object) -> None:
        """Raises on every rank unless all have the same settings."""
        everyone = self.gather(step, {name: str(value) for name, value in settings.items()})
        for name in settings:
            holders: dict[str, list[int]] = {}
            for rank, theirs in enumerate(everyone):
                holders.setdefault(theirs.get(name), []).append(rank)
            if len(holders) > 1:
                views = "; ".join(f"{name}={value} on {name_ranks(ranks)}" for value, ranks in holders.items())
                most = max(holders.values(), key=len)
                raise CommunicationError(
                    f"the ranks disagree at {step}: {views}", [rank for rank in range(self.size) if rank not in most]
                )

    def _exchange(self, step: str, text: str) -> list[Any]:
        store = self.store()
        turn = store.add(f"turns/{self.rank}", 1)
        keys = [f"{turn}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], text)
        deadline, pause = time.monotonic() + self.timeout, 1e-4
        while not store.check(keys):
            if time.monotonic() > deadline and (absent := [r for r, key in enumerate(keys) if not store.check([key])]):
                # Taking the turn back lets the ranks try again.
                store.delete_key(keys[self.rank])
                store.add(f"turns/{self.rank}", -1)
                raise _errors.missing(absent, self.rank, step, self.timeout)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        return [json.loads(answer) for answer in store.multi_get(keys)]


def _choose_timeout(timeout: float | None) -> float:
    name = "timeout"
    if timeout is None:
        name = "TERCET_EP_TIMEOUT"
        text = os.environ.get(name, "").strip()
        try:
            timeout = float(text) if text else DEFAULT_TIMEOUT_S
        except ValueError:
            raise ValueError(f"{name} must be a number of seconds, not {text!r}") from None
    if not 0 < real_number(name, timeout) <= _LONGEST_TIMEOUT_S:
        raise ValueError(f"{name} must be above 0 and at most {_LONGEST_TIMEOUT_S:.0f} seconds, not {timeout}")
    return float(timeout)
