from collections.abc import Iterable, Sequence


class CommunicationError(RuntimeError):
    """Another rank is missing, has failed, or disagrees with this one. `ranks` are those at fault, within the group."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class SkippedCallError(CommunicationError):
    """Every rank gave up the call at the same point, so they are still in step."""


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def missing(ranks: Sequence[int], waiter: int, call: str, timeout: float) -> CommunicationError:
    return CommunicationError(
        f"{name_ranks(ranks)} did not reach {call}: rank {waiter} timed out after {timeout:g} s", ranks
    )
