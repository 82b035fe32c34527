"""The sizes that a group agrees on. ep/plan/geometry.cpp holds the limits and the receive buffer's bound."""

import ctypes
import dataclasses
import functools
import numbers
import operator
from typing import Any

from tercet.ep import _native, _protocol


def whole_number(name: str, value: Any, most: int = 2**31 - 1, *, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}")
    return number


def real_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


@dataclasses.dataclass(frozen=True)
class Geometry:
    ranks: int
    experts: int
    tokens: int  # the most that a rank holds
    top_k: int
    padding: int
    tolerance_millionths: int
    rows: int  # of the receive buffer
    scratch_ints: int
    header_bytes: int

    @classmethod
    def of(cls, *, ranks: int, experts: int, tokens: int, top_k: int, padding: int, tolerance: float) -> "Geometry":
        sizes = (ctypes.c_int64 * 5)()
        tolerance = real_number("tolerance", tolerance)
        _native.library().measure(ctypes.addressof(sizes), ranks, experts, tokens, top_k, padding, tolerance)
        rows, millionths, scratch_ints, header_bytes, report_bytes = sizes
        if report_bytes != ctypes.sizeof(_protocol.Report):
            raise ImportError(f"{_native.LIBRARY_PATH} is from another version of Tercet; build it again")
        return cls(ranks, experts, tokens, top_k, padding, millionths, rows, scratch_ints, header_bytes)

    @property
    def homed(self) -> int:
        """The most experts that a rank is home to, and the number of its slots."""
        return -(-self.experts // self.ranks)

    def own_experts(self, rank: int) -> range:
        return range(self.experts)[rank * self.homed : (rank + 1) * self.homed]

    @functools.cached_property
    def arguments(self) -> tuple[int, ...]:
        return self.ranks, self.experts, self.top_k, self.padding, self.rows, self.tolerance_millionths
