"""The four calls, as sequences of native steps and a transport's movements. Buffer and MoE both stand on this."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tercet.ep import _native, _plan, _protocol, _rows
from tercet.ep._distributed import Distributed
from tercet.ep._errors import CommunicationError, SkippedCallError
from tercet.ep._group import Group
from tercet.ep._mapped import PeerMemory, parts_arguments
from tercet.ep._native import EVERYTHING, Span
from tercet.ep._ordering import Streams, Threads
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._planner import Planner
from tercet.ep._protocol import Call, Fault
from tercet.ep._rows import Rows
from tercet.ep._transport import Parts, Step, Transport
from tercet.ep._wire import Wire


class Channel:
    """Callers check arguments and allocate results under `admitting`, and make the calls through `order`."""

    def __init__(self, group: Group, transport: Transport, stream_priority: int = -1) -> None:
        self.group, self.transport, self.window = group, transport, transport.window
        self.geometry, self.row = self.window.geometry, self.window.row
        self.order = Streams(self.row.device, stream_priority) if self.row.device.type == "cuda" else Threads()
        self.planner = Planner(transport.node_starts)
        self.multiprocessors = 0  # for the next call; 0 for all
        self.spare_ids = 0  # the ids that its callers never see, at the top of the range
        self._failure: BaseException | None = None

    @property
    def maps_memory(self) -> bool:
        return self.transport.maps_memory

    @property
    def is_broken(self) -> bool:
        return self._failure is not None or self.window.report.fault != Fault.none

    @property
    def has_unreported_error(self) -> bool:
        report = self.window.report
        return self._failure is None and bool(report.fault or report.bad_id_found)

    def check(self) -> None:
        """Raises what has gone wrong so far, without waiting for the device."""
        self._raise_failure()
        self._raise_bad_id()

    @contextlib.contextmanager
    def admitting(self) -> Iterator[None]:
        """If the call fails here on one rank, the others hear why, and do not wait for it."""
        self._raise_failure()
        if self.transport.uses_collectives:
            self._forbid_capture()
        try:
            if self.row.device.type == "cuda":
                self._raise_bad_id()
            yield
        except Exception as error:
            if self.group.size > 1:
                note = _protocol.note_for(error)
                with contextlib.suppress(CommunicationError), self._in_step():
                    self.order.run(lambda: self.transport.refuse(note))
            raise

    @contextlib.contextmanager
    def confined(self, multiprocessors: int) -> Iterator[None]:
        before, self.multiprocessors = self.multiprocessors, multiprocessors
        try:
            yield
        finally:
            self.multiprocessors = before

    def leave(self) -> None:
        self.order.finish()
        if not self.is_broken and self.order.lost_error is None and self.group.size > 1:
            self.order.run(self.transport.leave)
            self.order.finish()

    def announce(self, *change: object) -> None:
        """Comes before a set-up in mid-run. A rank that does not make it waits in dispatch, and so hears of it here."""
        self._raise_failure()
        step = Step(Call.dispatch.tag(*change), _plan.blank_plan(self.window, 0), is_planning=True)
        with self._in_step():
            self.order.run(lambda: self.transport.meet(step))

    def share_counts(self, counts: Tensor, *arguments: object) -> Tensor:
        """Every rank's `counts`, until the next call. The ranks must agree on the `arguments`."""
        step = Step(Call.rebalance.tag(*arguments), _plan.blank_plan(self.window, 0), is_planning=True)
        with self._in_step():
            self.window.publish_counts(counts)
            self.transport.meet(step)
        everyone: Tensor = self.window.counts[:, : len(counts)]
        return everyone

    def make_plan(self, step: Step, ids: Tensor, planner: Planner | None = None) -> None:
        _plan.count_pairs(self.window, step.plan, ids)
        self.transport.meet(step)
        (planner or self.planner).place(self.window, step.plan, ids)

    def dispatch(
        self,
        plan: MoonEPCommPlan,
        ids: Tensor | None,
        given: Rows,
        results: Rows,
        planner: Planner | None = None,
        due: Span = EVERYTHING,
    ) -> None:
        """With ids it first fills in the plan. A result may be the window's. Rows past those `due` are left to
        `send_more`."""
        absent = (ids is None, given.weights is None, given.scales is None)
        tag = Call.dispatch.tag(absent, due, *(planner or self.planner).settings())
        step = Step(tag, plan, ids is not None, self.multiprocessors, due)
        with self._in_step():
            if ids is None:
                self.transport.meet(step)
            else:
                self.make_plan(step, ids, planner)
            self.transport.send_rows(step, *given)
            _rows.expand(self.window, step, results)
        if self.row.device.type == "cpu":
            self._raise_bad_id()

    def send_more(self, plan: MoonEPCommPlan, hidden: Tensor, rows: Tensor, due: Span) -> None:
        step = Step(Call.dispatch.tag(due), plan, False, self.multiprocessors, due)
        with self._in_step():
            self.transport.send_rows(step, hidden, None, None)
            _rows.expand(self.window, step, Rows(rows))

    def combine(
        self,
        plan: MoonEPCommPlan,
        given: tuple[Tensor, Tensor | None],
        results: tuple[Tensor, Tensor | None],
        due: Span = EVERYTHING,
    ) -> None:
        """Only the columns that are `due`. What is given may be the window's."""
        step = Step(Call.combine.tag(given[1] is None, due), plan, False, self.multiprocessors, due)
        with self._in_step():
            if not isinstance(self.transport, PeerMemory):  # a call that is skipped must leave the rows as they were
                self.transport.meet(step)
            _rows.fold(self.window, step, *given)
            if self.maps_memory:
                self.transport.meet(step)
            self.transport.fetch_rows(step, *results)

    def lend_experts(self, plan: MoonEPCommPlan, parts: Sequence[Parts], *, pools_are_shared: bool = True) -> None:
        with self._in_step():
            step, mover = self._meet_with_parts(Call.prefetch_weight, plan, parts, pools_are_shared)
            mover.lend_experts(step, parts)

    def collect_gradients(self, plan: MoonEPCommPlan, parts: Sequence[Parts], *, pools_are_shared: bool = True) -> None:
        with self._in_step():
            step, mover = self._meet_with_parts(Call.reduce_grad, plan, parts, pools_are_shared)
            mover.collect_gradients(step, parts)

    def clear_slots(self, plan: MoonEPCommPlan, parts: Sequence[Parts]) -> None:
        for part in parts:
            _native.library().clear_slots(*self._start(), *parts_arguments(plan, part))

    def _meet_with_parts(
        self, call: Call, plan: MoonEPCommPlan, parts: Sequence[Parts], pools_are_shared: bool
    ) -> tuple[Step, Transport]:
        takes_detour = self.maps_memory and not pools_are_shared
        if takes_detour:
            self._forbid_capture()
        formats = [(name, pool.dtype, pool.shape[2:]) for _, pool, name in parts]
        step = Step(call.tag(formats, takes_detour), plan, False, self.multiprocessors)
        self.transport.meet(step)
        return step, self._detour if takes_detour else self.transport

    @functools.cached_property
    def _detour(self) -> Transport:
        """For pools that the peers have not mapped."""
        return Distributed(self.window, Wire(self.group, self.row.device))

    def _start(self) -> tuple[int, ...]:
        return *_native.launch(self.row.device, self.multiprocessors), *self.window.member

    def _forbid_capture(self) -> None:
        if self.row.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph needs peer memory: with torch.distributed, the host reads what to send")

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """A rank that stops in the middle of a call cannot know where its peers are."""
        try:
            yield
        except SkippedCallError:
            raise
        except BaseException as error:
            self._failure = error
            raise

    def _raise_failure(self) -> None:
        if self.row.device.type == "cuda" and self.window.report.fault != Fault.none and self._failure is None:
            self._failure = self.window.report.error(self.group.rank, self.group.timeout)
        if failure := self._failure or self.order.lost_error:
            message = f"{str(failure) or type(failure).__name__}. No more calls can follow; make a new Buffer or layer"
            raise CommunicationError(message, getattr(failure, "ranks", ()))

    def _raise_bad_id(self) -> None:
        report = self.window.report
        if report.bad_id_found:
            report.bad_id_found = 0
            bad_id = report.bad_id - self.spare_ids * (report.bad_id >= 0)
            raise ValueError(
                f"rank {report.bad_id_rank} sent token {report.bad_id_token} to expert id {bad_id}, which is "
                f"out of range: ids are from 0 to {self.geometry.experts - self.spare_ids - 1}, or -1 for no expert"
            )
