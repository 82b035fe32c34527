"""How a step's batch is shared out among the ranks, and among each rank's passes."""

import heapq
import itertools
import math
from collections.abc import Sequence

from tercet.train.batches import share
from tercet.train.settings import Settings


def passes_per_step(settings: Settings, ranks: int) -> int:
    """How many forward and backward passes each rank makes. None of them may be empty."""
    size = settings.batch_size
    if ranks > size:
        raise ValueError(f"a step has {size} examples to share out, so it cannot use {ranks} ranks; raise --batch-size")
    passes = math.ceil(size / (ranks * (settings.micro_batch_size or size)))
    if ranks * passes > size:
        raise ValueError(f"with --micro-batch-size 1, --batch-size must be a multiple of the {ranks} ranks, not {size}")
    return passes


def divide(settings: Settings, ranks: int, shares: Sequence[int] = ()) -> list[list[range]]:
    """For each rank and pass, its examples' places in the batch."""
    size, passes = settings.batch_size, passes_per_step(settings, ranks)
    if not shares:
        parts = ranks * passes
        return [[share(size, part, parts) for part in range(rank, parts, ranks)] for rank in range(ranks)]
    most = settings.micro_batch_size or size
    enough = math.ceil(max(_counts(size, shares, 1, size)) / most)
    options = range(passes, max(passes, min(enough, size // ranks)) + 1)
    choices = [(count, _counts(size, shares, count, count * most)) for count in options]
    passes, counts = min(choices, key=lambda choice: max(n / s for n, s in zip(choice[1], shares, strict=True)))
    return [
        [
            range(end - count + own.start, end - count + own.stop)
            for own in (share(count, p, passes) for p in range(passes))
        ]
        for count, end in zip(counts, itertools.accumulate(counts), strict=True)
    ]


def _counts(size: int, shares: Sequence[int], least: int, most: int) -> list[int]:
    """Each example goes to the rank that would finish it first."""
    counts = [least] * len(shares)
    finishes = sorted(((least + 1) / speed, rank) for rank, speed in enumerate(shares))
    for _ in range(size - sum(counts)):
        rank = heapq.heappop(finishes)[1]
        counts[rank] += 1
        if counts[rank] < most:
            heapq.heappush(finishes, ((counts[rank] + 1) / shares[rank], rank))
    return counts
