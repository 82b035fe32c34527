"""What one call puts on each rank's links, as the transports move it. The unit is a row, or an expert."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tercet.simulate.cluster import Cluster


@dataclasses.dataclass(frozen=True, eq=False)
class Links:
    """Each is int64 [sender, receiver]. The call that brings results or gradients back moves as much the other way."""

    network: Tensor
    node: Tensor

    @classmethod
    def idle(cls, ranks: int) -> "Links":
        return cls(*torch.zeros(2, ranks, ranks, dtype=torch.int64))


def row_links(cluster: Cluster, destinations: Sequence[Tensor]) -> Links:
    """`destinations` has, for each rank, the rank of each of its pairs or -1: [tokens, top_k]."""
    links, size, ranks = Links.idle(cluster.ranks), cluster.ranks_per_node, torch.arange(cluster.ranks)
    for source, pairs in enumerate(destinations):
        visits = torch.zeros(len(pairs), 1 + cluster.ranks, dtype=torch.bool).scatter_(1, 1 + pairs.long(), True)[:, 1:]
        relays = ranks[source % size :: size]
        links.network[source, relays] += visits.unflatten(1, (cluster.nodes, size)).any(2).sum(0)
        links.node[relays[ranks // size], ranks] += visits.sum(0)
    for counts in (links.network, links.node):
        counts.fill_diagonal_(0)
    return links


def expert_links(cluster: Cluster, copies: Iterable[tuple[int, int, int]]) -> Links:
    """`copies` are an expert, the rank that has it, and one that needs it."""
    links, size = Links.idle(cluster.ranks), cluster.ranks_per_node
    borrowers = collections.defaultdict(list)
    for expert, lender, borrower in sorted(copies):
        borrowers[expert, lender, borrower // size].append(borrower)
    for (_, lender, node), ranks in borrowers.items():
        entry = lender if node == lender // size else ranks[0]
        links.network[lender, entry] += entry != lender
        for rank in ranks:
            links.node[entry, rank] += rank != entry
    return links


def rows_of_each(ranks: int, destinations: Sequence[Tensor]) -> Tensor:
    return count_values(destinations, ranks).sum(0)


def count_values(tensors: Sequence[Tensor], values: int) -> Tensor:
    """[tensors, values], leaving out -1."""
    return torch.stack([(1 + tensor.flatten()).bincount(minlength=1 + values)[1:] for tensor in tensors])


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """-1 stays -1."""
    return functional.pad(table, (0, 1), value=-1)[ids.long()]
