"""Signals that ask a run to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Collects requests to stop, so that neither a step nor a save is cut in half."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup the run goes on
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        numbers.clear()
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
