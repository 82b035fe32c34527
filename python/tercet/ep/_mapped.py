"""The two transports whose ranks map each other's memory. They differ only in how they wait."""

import abc
import ctypes
import math
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from tercet.ep import _native, _rows
from tercet.ep._errors import CommunicationError, name_ranks
from tercet.ep._lifelines import Lifelines
from tercet.ep._native import address
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._protocol import Call, Fault
from tercet.ep._traffic import Cargo, Traffic
from tercet.ep._transport import Parts, Step
from tercet.ep._window import Window

Note = ctypes.Array[ctypes.c_char] | None

_SLICE_S = 0.1  # how often a waiting process looks for signals
_PATIENCE_S = 2.0  # once the group is ending anyway


class MappedTransport(abc.ABC):
    maps_memory = True
    uses_collectives = False
    node_starts: tuple[int, ...] = ()

    def __init__(self, window: Window, timeout: float) -> None:
        self.window, self.traffic = window, Traffic()
        self._timeout = timeout
        self._headers = window.peers(window.header)
        self._library = _native.library()

    @abc.abstractmethod
    def meet(self, step: Step) -> None: ...

    def send_rows(self, step: Step, hidden: Tensor, weights: Tensor | None, scales: Tensor | None) -> None:
        links = self.window.pair_links if step.is_planning else None
        self.traffic.memory[Cargo.rows] += _rows.scatter(
            self.window, step, step.plan.dst, hidden, (weights, links), scales
        )
        self.meet(step)

    def fetch_rows(self, step: Step, hidden: Tensor, weights: Tensor | None) -> None:
        self.traffic.memory[Cargo.rows] += _rows.gather(self.window, step, step.plan.dst, hidden, weights)
        self.meet(step)  # after which this rank may write its window again

    def lend_experts(self, step: Step, parts: Sequence[Parts]) -> None:
        for part in parts:
            self._move_experts(self._library.lend_experts, step, part)
        self.meet(step)

    def collect_gradients(self, step: Step, parts: Sequence[Parts]) -> None:
        for part in parts:
            self._move_experts(self._library.collect_gradients, step, part, _native.ELEMENTS[part.own.dtype])
        self.meet(step)

    def _move_experts(self, move: Callable[..., int], step: Step, parts: Parts, *more: int) -> None:
        arguments = (*_rows.start(self.window, step), *parts_arguments(step.plan, parts), *more)
        self.traffic.memory[Cargo.experts] += move(*arguments)

    def _barrier(self, step: Step | Call, timeout: float, note: Note = None) -> list[int]:
        window = self.window
        stamp = step.plan._stamp if isinstance(step, Step) and not step.is_planning else None
        return [
            *_native.launch(window.row.device),
            window.geometry.ranks,
            window.rank,
            *self._headers,
            window.report_address,
            step.value if isinstance(step, Call) else step.tag,
            address(stamp),
            int(timeout * 1e9),
            0 if note is None else ctypes.addressof(note),
        ]


def parts_arguments(plan: MoonEPCommPlan, parts: Parts) -> tuple[int, ...]:
    pool = parts.pool
    part_bytes = pool.nbytes // (pool.shape[0] * pool.shape[1])
    rank_stride = pool.stride(0) * pool.element_size()
    return address(plan.experts_to_copy), part_bytes, address(parts.own), address(pool), rank_stride


class PeerMemory(MappedTransport):
    """GPUs. The host never waits, so a failure shows in the window's report some time later."""

    name = "peer"

    def meet(self, step: Step) -> None:
        if step.plan.R > 1:
            self._library.gpu_barrier(*self._barrier(step, self._timeout))

    def refuse(self, note: bytes) -> None:
        text = ctypes.create_string_buffer(note)
        self._library.gpu_barrier(*self._barrier(Call.refusal, self._timeout, text))

    def leave(self) -> None:
        self._library.gpu_barrier(*self._barrier(Call.farewell, 0))


class SharedMemory(MappedTransport):
    """Processes on one machine."""

    name = "shared"

    def __init__(self, window: Window, timeout: float, lifelines: Lifelines) -> None:
        super().__init__(window, timeout)
        self._lifelines = lifelines
        self._is_ahead = False  # it has announced a refusal, and has not waited there

    def meet(self, step: Step) -> None:
        if step.plan.R > 1:
            self._arrive(step)
            self._wait(step, self._timeout)
            self._conclude(step)

    def refuse(self, note: bytes) -> None:
        self._arrive(Call.refusal, ctypes.create_string_buffer(note))
        self._is_ahead = True

    def leave(self) -> None:
        if self._is_ahead:
            self._wait(Call.farewell, min(self._timeout, _PATIENCE_S))
        self._library.arrive(*self._barrier(Call.farewell, 0))

    def _arrive(self, step: Step | Call, note: Note = None) -> None:
        if self._is_ahead and not self._wait(step, self._timeout):
            self._conclude(step)
        self._is_ahead = False
        self._library.arrive(*self._barrier(step, 0, note))

    def _wait(self, step: Step | Call, timeout: float) -> bool:
        deadline, last_chance = time.monotonic() + timeout, math.inf
        while not self._library.wait_for_peers(*self._barrier(step, min(timeout, _SLICE_S))):
            if time.monotonic() > deadline:
                return False
            if ended := self._lifelines.ended():
                # It may have said why before it ended, which shows once the others are here.
                last_chance = min(last_chance, time.monotonic() + _PATIENCE_S)
                if time.monotonic() > last_chance and step != Call.farewell:
                    call = step if isinstance(step, Call) else Call.of(step.tag)
                    raise CommunicationError(f"{name_ranks(ended)} ended without finishing {call.name}", ended)
        return True

    def _conclude(self, step: Step | Call) -> None:
        self._library.conclude(*self._barrier(step, 0))
        report = self.window.report
        if report.fault != Fault.none:
            error = report.error(self.window.rank, self._timeout)
            report.fault = Fault.none
            raise error
