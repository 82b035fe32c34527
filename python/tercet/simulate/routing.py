"""The calls to simulate: a trace's, shared out among the cluster's ranks, or synthetic ones."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tercet.ep._trace import Routing, Trace


def replay(trace: Trace, ranks: int, tokens: int | None, steps: int | None, seed: int) -> Iterator[Routing]:
    """With `tokens`, each rank draws so many from all of the call's."""
    generator = torch.Generator().manual_seed(seed)
    last = sorted({call.step for call in trace.calls})[:steps][-1]
    for call in (call for call in trace.calls if call.step <= last):
        everyone = torch.cat(call.ids)
        if tokens and len(everyone):
            yield call._replace(ids=list(everyone[torch.randint(len(everyone), (ranks, tokens), generator=generator)]))
        else:
            yield call if len(call.ids) == ranks else call._replace(ids=list(everyone.tensor_split(ranks)))


def synthesise(
    experts: int, shape: tuple[int, int, int], steps: int, skew: float, drift: float, seed: int
) -> Iterator[Routing]:
    """`shape` is ranks, tokens and top_k. Popularities are log-normal; `drift` of their variance is new each step."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(experts, generator=generator)
    for step in range(1, steps + 1):
        popularity = (skew * logits).softmax(0)
        yield Routing(step, 0, [_draw(popularity, *shape[1:], generator) for _ in range(shape[0])])
        logits = math.sqrt(1 - drift) * logits + math.sqrt(drift) * torch.randn(experts, generator=generator)


def _draw(popularity: Tensor, tokens: int, top_k: int, generator: torch.Generator) -> Tensor:
    """Without replacement. Drawing again on a repeat costs far less than a key for every token and expert."""
    ids = torch.empty(top_k, tokens, dtype=torch.int64)
    for k in range(top_k):
        ids[k] = torch.multinomial(popularity, tokens, replacement=True, generator=generator)
        repeats = (ids[:k] == ids[k]).any(0).nonzero().flatten()
        while len(repeats):
            ids[k, repeats] = torch.multinomial(popularity, len(repeats), replacement=True, generator=generator)
            repeats = repeats[(ids[:k, repeats] == ids[k, repeats]).any(0)]
    return ids.T.int().contiguous()
