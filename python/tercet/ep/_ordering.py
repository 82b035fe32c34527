"""Runs a channel's calls one at a time, wherever the caller is and whether or not it waits."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
Work = Callable[[], None]


class HostEvent:
    """torch.cuda.Event's waiting methods, for CPU tensors. They raise what the call raised."""

    def __init__(self, future: "concurrent.futures.Future[None] | None" = None) -> None:
        self._future = future  # None for a call that has finished

    def query(self) -> bool:
        return self._future is None or self._future.done()

    def synchronize(self) -> None:
        if self._future is not None:
            self._future.result()

    def wait(self, stream: object = None) -> None:
        self.synchronize()


Event = torch.cuda.Event | HostEvent


class Streams:
    lost_error = None  # a GPU's errors are all in the window's report

    def __init__(self, device: torch.device, priority: int) -> None:
        self._device = device
        self._side = torch.cuda.Stream(device, priority)
        self._last = torch.cuda.current_stream(device)

    def run(self, work: Callable[[], Result]) -> Result:
        with torch.cuda.device(self._device):
            self._follow_last(torch.cuda.current_stream())
            return work()

    def start(self, work: Work, tensors: Iterable[object]) -> Event:
        """The tensors exist already, so the side stream also waits for whatever filled them."""
        with torch.cuda.device(self._device):
            self._side.wait_stream(torch.cuda.current_stream())
            self._follow_last(self._side)
            with torch.cuda.stream(self._side):
                work()
            for tensor in tensors:
                if isinstance(tensor, Tensor):
                    tensor.record_stream(self._side)
            event: torch.cuda.Event = self._side.record_event()
            return event

    @contextlib.contextmanager
    def forked(self) -> Iterator[contextlib.AbstractContextManager[object]]:
        """Within a call. It gives a context whose work runs beside the current stream's, until both are done."""
        current = torch.cuda.current_stream()
        self._side.wait_stream(current)
        try:
            yield torch.cuda.stream(self._side)
        finally:
            current.wait_stream(self._side)

    def finish(self) -> None:
        torch.cuda.synchronize(self._device)  # a graph's replay may be on any stream

    def _follow_last(self, stream: torch.cuda.Stream) -> None:
        # A capture cannot wait for what lies outside it. It need not: torch.cuda.graph synchronises first.
        if stream != self._last and _is_capturing(stream) == _is_capturing(self._last):
            stream.wait_stream(self._last)
        self._last = stream


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class Threads:
    def __init__(self) -> None:
        self._worker: concurrent.futures.ThreadPoolExecutor | None = None
        self._last: concurrent.futures.Future[None] | None = None
        self.lost_error: BaseException | None = None  # of a call on the worker; as on a GPU, it is the last

    def run(self, work: Callable[[], Result]) -> Result:
        self.finish()
        if self.lost_error is not None:
            raise self.lost_error
        return work()

    def start(self, work: Work, tensors: Iterable[object]) -> Event:
        def attempt() -> None:
            if self.lost_error is not None:  # its inputs may be the results of the call that failed
                raise self.lost_error
            try:
                work()
            except BaseException as error:
                self.lost_error = error
                raise

        self._worker = self._worker or concurrent.futures.ThreadPoolExecutor(1, "tercet-ep")
        self._last = self._worker.submit(attempt)
        return HostEvent(self._last)

    @contextlib.contextmanager
    def forked(self) -> Iterator[contextlib.AbstractContextManager[object]]:
        """The processor that would move the rows is the one that multiplies them, so they take turns."""
        yield contextlib.nullcontext()

    def finish(self) -> None:
        if self._last is not None:
            concurrent.futures.wait([self._last])
