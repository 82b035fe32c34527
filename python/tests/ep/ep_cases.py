"""One table of routings. Every rank can draw every rank's inputs."""

import dataclasses

import torch

from tercet.ep import Buffer, MoE
from tercet.ep.buffer import create_nvl_dist_tensor, pad_dim0_for_alignment

LIMITS = {torch.float32: 2e-6, torch.bfloat16: 7e-3}  # of a layer's error against float64


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    tokens: tuple[int, ...]  # each rank's; the first so many are used
    experts: int = 12
    top_k: int = 3
    routing: str = "skewed"
    padding: int = 8
    width: int = 128
    tolerance: float = 0.0

    def for_ranks(self, ranks):
        return dataclasses.replace(self, tokens=self.tokens[:ranks])

    def inputs(self, rank, dtype=torch.bfloat16):
        """Tokens, ids and weights, on the CPU."""
        generator = torch.Generator().manual_seed(rank)
        count = self.tokens[rank]
        x = torch.randn(count, self.width, generator=generator).to(dtype)
        weights = torch.rand(count, self.top_k, generator=generator) + 0.1
        anything = torch.randint(self.experts, (count, self.top_k), generator=generator)
        if self.routing == "one expert":
            ids = torch.full_like(anything, self.experts - 1)
        elif self.routing == "holes":
            ids = anything.masked_fill(torch.rand(anything.shape, generator=generator) < 0.5, -1)
        elif self.routing == "nowhere":
            ids = torch.full_like(anything, -1)
        elif self.routing == "repeats":
            ids = anything
        else:
            popularity = 1.5 * torch.randn(self.experts, generator=torch.Generator().manual_seed(99))
            noise = -torch.empty(count, self.experts).exponential_(generator=generator).log()
            ids = (popularity + noise).topk(self.top_k).indices
        return x, ids.int(), weights

    def layer(self, inner, **options):
        torch.manual_seed(0)
        sizes = (self.width, inner, self.experts, self.top_k, max(1, *self.tokens))
        return MoE(*sizes, **{"router": False, "tolerance": self.tolerance} | options)

    def buffer(self, backend, **options):
        sizes = (max(1, *self.tokens), self.width, self.top_k, self.experts, len(self.tokens))
        return Buffer(*sizes, token_padding=self.padding, tolerance=self.tolerance, **backend.options | options)


CASES = (
    Case("skewed", (40, 40, 40, 40)),
    Case("all to one expert", (33, 33, 33, 33), top_k=1, routing="one expert"),
    Case("one expert, named thrice", (20, 20, 20, 20), routing="one expert", padding=1),
    Case("uneven tokens", (50, 0, 7, 1), padding=128),
    Case("ids of -1", (30, 25, 30, 2), routing="holes"),
    Case("only ids of -1", (5, 5, 5, 5), routing="nowhere"),
    Case("no tokens at all", (0, 0, 0, 0)),
    Case("experts that do not divide", (31, 29, 37, 23), experts=5, top_k=2),
    Case("fewer experts than ranks", (9, 9, 9, 9), experts=1, top_k=1),
    Case("a tolerance", (64, 64, 64, 64), experts=24, tolerance=0.2),
    Case("many pairs, wide rows", (300, 280, 290, 310), experts=70, top_k=32, routing="repeats", width=1096),
)


def make_pool(shape, dtype, rank, ranks, device):
    """[ranks, *shape], with a gap after each rank's part."""
    padded = pad_dim0_for_alignment(shape, dtype, device=device)
    pool = create_nvl_dist_tensor([padded, *shape[1:]], dtype, rank, ranks, device=device)
    return pool.view(ranks, padded, *shape[1:])[:, : shape[0]]


def experts_of_segments(plan, rank):
    homed = plan.experts_to_copy.shape[1]
    return [*range(rank * homed, (rank + 1) * homed), *plan.experts_to_copy[rank].tolist()]
