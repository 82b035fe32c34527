"""The native steps that move rows, for whichever transport has the windows mapped."""

from torch import Tensor

from tercet.ep import _native
from tercet.ep._native import address
from tercet.ep._transport import Step
from tercet.ep._window import Window


def start(window: Window, step: Step) -> tuple[int, ...]:
    return *_native.launch(window.row.device, step.multiprocessors), *window.member


def scatter(window: Window, step: Step, dst: Tensor, hidden: Tensor, *of_pairs: Tensor | None) -> int:
    """`of_pairs` are weights and links. Returns the bytes of rows written to other ranks, where that is counted."""
    moved: int = _native.library().scatter_rows(
        *start(window, step),
        *(len(hidden), window.row.bytes),
        *map(address, (dst, hidden, *of_pairs)),
        *window.peers(window.rows),
        *window.peers(window.weights),
        *window.peers(window.links),
    )
    return moved


def gather(window: Window, step: Step, dst: Tensor, hidden: Tensor, weights: Tensor | None) -> int:
    """Returns the bytes of rows read from other ranks, where that is counted."""
    sources = (*window.peers(window.rows), *window.peers(window.weights))
    return _gather(window, step, dst, sources, hidden, weights)


def add_up(window: Window, step: Step, places: Tensor, terms: Tensor, hidden: Tensor) -> None:
    """Adds the `terms` that each token's `places` name. It is `gather`'s kernel, so the bits are the same."""
    _gather(window, step, places, (address(terms), window.rows.nbytes, 0, 0), hidden, None)


def _gather(
    window: Window, step: Step, dst: Tensor, sources: tuple[int, ...], hidden: Tensor, weights: Tensor | None
) -> int:
    moved: int = _native.library().gather_rows(
        *start(window, step),
        *(len(hidden), window.row.bytes, _native.ELEMENTS[window.row.dtype], address(dst)),
        *(*sources, address(hidden), address(weights)),
    )
    return moved
