"""torch.distributed's collectives, with a deadline and the name of whoever missed it."""

import contextlib
import datetime
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tercet.ep import _errors
from tercet.ep._errors import CommunicationError, name_ranks
from tercet.ep._group import Group
from tercet.ep._roll_call import RollCall
from tercet.ep._traffic import Cargo, Traffic

_SLICE_S = 0.1
_GRACE_S = 2.0  # for the other survivors to answer a roll call


class Wire:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self.traffic = group, Traffic()
        backends = dict(entry.split(":") for entry in dist.get_backend_config(group.process_group).split(","))
        if device.type == "cuda" and backends.get("cuda", "gloo") != "gloo":
            self._device = device
        else:  # Gloo sends from the CPU
            self._device = torch.device("cpu" if "cpu" in backends else "cuda")
        self._roll_call = RollCall(group)
        # NCCL connects in its first call, which blocks with no deadline. Right now every rank is known to be here.
        self.broadcast("opening a channel", torch.zeros(1, device=device))

    def exchange(
        self, call: str, data: Tensor, sent: Sequence[int], received: Sequence[int], cargo: Cargo = Cargo.control
    ) -> Tensor:
        """An all-to-all of `data`'s rows: so many to each rank, and so many from each."""
        # As bytes, which every back end can send.
        row_shape = data.shape[1:]
        outgoing = data.reshape(len(data), row_shape.numel()).view(torch.uint8).to(self._device)
        incoming = outgoing.new_empty(sum(received), outgoing.shape[1])
        self.traffic.network[cargo] += (sum(sent) - sent[self._group.rank]) * outgoing.shape[1]
        self._finish(
            call,
            lambda: dist.all_to_all_single(
                incoming, outgoing, list(received), list(sent), self._group.process_group, async_op=True
            ),
        )
        return incoming.to(data.device).view(data.dtype).view(len(incoming), *row_shape)

    def broadcast(self, call: str, row: Tensor) -> Tensor:
        """Every rank's `row`."""
        ones = [1] * self._group.size
        return self.exchange(call, row.expand(self._group.size, *row.shape).contiguous(), ones, ones)

    def _finish(self, call: str, start: Callable[[], dist.Work | None]) -> None:
        group, roll_call = self._group, self._roll_call
        grace = min(_GRACE_S, group.timeout / 2)
        began, marks = time.monotonic(), None
        try:
            work = start()
            while work is not None and not self._is_done(work):
                waited = time.monotonic() - began
                # A quick collective costs the store nothing. In a slow one, the ranks that are there keep saying so.
                if waited > grace / 2:
                    roll_call.answer()
                if waited > group.timeout - grace and marks is None:
                    marks = roll_call.marks()
                elif waited > group.timeout:
                    roll_call.give_up()
                    if absent := roll_call.silent_since(marks):
                        raise _errors.missing(absent, group.rank, call, group.timeout)
                    raise RuntimeError(f"all ranks are there, but it timed out after {group.timeout:g} s")
        except CommunicationError:
            raise
        except RuntimeError as error:
            roll_call.give_up()
            absent = roll_call.silent_for(min(group.timeout, _GRACE_S))
            cause = f"{name_ranks(absent)} did not reach {call}" if absent else f"{call} failed on rank {group.rank}"
            raise CommunicationError(f"{cause}: {error}", absent) from error

    def _is_done(self, work: dist.Work) -> bool:
        """Waits a little, and raises if the collective has failed."""
        if self._device.type == "cpu":
            with contextlib.suppress(RuntimeError):  # Gloo's wait times out without harm
                work.wait(datetime.timedelta(seconds=_SLICE_S))
        if not work.is_completed():
            time.sleep(0)  # NCCL's would abort, so it is polled
            return False
        work.wait()
        return True
