"""The native steps that move rows, for whichever transport has the windows mapped."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tercet.ep import _native, _plan
from tercet.ep._native import address
from tercet.ep._transport import Step
from tercet.ep._window import Window

_NO_SCALES = (0, 0, 0, 0)


class Rows(NamedTuple):
    """What a dispatch takes, or gives."""

    values: Tensor  # bytes, if they are FP8
    weights: Tensor | None = None
    scales: Tensor | None = None


def start(window: Window, step: Step) -> tuple[int, ...]:
    return *_native.launch(window.row.device, step.multiprocessors), *window.member


def scatter(
    window: Window, step: Step, dst: Tensor, hidden: Tensor, of_pairs: Sequence[Tensor | None], scales: Tensor | None
) -> int:
    """`of_pairs` are weights and links. Returns the bytes of rows written to other ranks, where that is counted."""
    moved: int = _native.library().scatter_rows(
        *start(window, step),
        *(len(hidden), hidden.shape[1] * hidden.element_size()),
        *map(address, (dst, hidden, *of_pairs)),
        *window.peers(window.rows),
        *window.peers(window.weights),
        *window.peers(window.links),
        *(_NO_SCALES if scales is None else (scales.shape[1], address(scales), *window.peers(window.fp8_rows[1]))),
        *step.due,
    )
    return moved


def expand(window: Window, step: Step, results: Rows) -> None:
    """Copies the heads that have arrived to their tokens' rows, and zeroes the padding."""
    plan, (rows, weights, scales) = step.plan, results
    _native.library().expand_rows(
        *start(window, step),
        *(rows.shape[1] * rows.element_size(), _plan.used_rows_address(plan)),
        address(window.links if step.is_planning else plan._links),
        *map(address, (window.rows, None if weights is None else window.weights, plan._links, rows, weights)),
        *(_NO_SCALES if scales is None else (scales.shape[1], address(window.fp8_rows[1]), address(scales), 0)),
        *step.due,
    )


def fold(window: Window, step: Step, rows: Tensor, weights: Tensor | None) -> None:
    """Adds up each token's rows, into its head in the window."""
    _native.library().fold_rows(
        *start(window, step),
        *(window.row.bytes, _native.ELEMENTS[window.row.dtype], _plan.used_rows_address(step.plan)),
        *map(address, (step.plan._links, rows, weights, window.rows, window.weights)),
        *step.due.times(window.row.dtype.itemsize),
    )


def gather(window: Window, step: Step, dst: Tensor, hidden: Tensor, weights: Tensor | None) -> int:
    """Returns the bytes of rows read from other ranks, where that is counted."""
    sources = (*window.peers(window.rows), *window.peers(window.weights))
    return gather_from(window, step, dst, sources, hidden, weights)


def add_up(window: Window, step: Step, places: Tensor, terms: Tensor, hidden: Tensor) -> None:
    """Adds the `terms` that each token's `places` name. It is `gather`'s kernel, so the bits are the same."""
    gather_from(window, step, places, (address(terms), window.rows.nbytes, 0, 0), hidden, None)


def gather_from(
    window: Window, step: Step, dst: Tensor, sources: tuple[int, ...], hidden: Tensor, weights: Tensor | None
) -> int:
    moved: int = _native.library().gather_rows(
        *start(window, step),
        *(len(hidden), window.row.bytes, _native.ELEMENTS[window.row.dtype], address(dst)),
        *(*sources, address(hidden), address(weights)),
        *step.due.times(window.row.dtype.itemsize),
    )
    return moved
