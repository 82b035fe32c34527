"""The model: from a step's decision to time, bytes and memory."""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from tercet.simulate.links import Links, row_links, rows_of_each
from tercet.simulate.strategies import Decision, Setting


class Layer(NamedTuple):
    hidden_size: int
    inner_size: int
    element_bytes: int = 2

    @property
    def expert_elements(self) -> int:
        return 3 * self.hidden_size * self.inner_size


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one layer's step. Bytes on links are the whole group's, and memory is the fullest rank's."""

    fullest_rank_over_mean: float
    compute_ms: float
    rows_ms: float
    experts_ms: float
    network_row_bytes: float
    network_expert_bytes: float
    node_row_bytes: float
    node_expert_bytes: float
    migration_bytes: float  # which takes no time here
    layer_memory_bytes: float
    shared_memory_bytes: float

    @property
    def total_ms(self) -> float:
        return self.compute_ms + self.rows_ms + self.experts_ms


def cost_of(decision: Decision, setting: Setting, layer: Layer) -> Cost:
    cluster = setting.cluster
    row_bytes, expert_bytes = (layer.element_bytes * count for count in (layer.hidden_size, layer.expert_elements))
    rows = rows_of_each(cluster.ranks, decision.destinations)
    most, passes = int(rows.max()), 2 if setting.is_training else 1
    row_calls = [row_links(cluster, decision.destinations)] * 2 * passes

    def milliseconds(links: Links, unit: int) -> float:
        """A call ends when its busiest rank has, first on the network and then in the node."""
        gigabytes = [_busiest(counts) * unit / 1e9 for counts in (links.network, links.node)]
        seconds = gigabytes[0] / cluster.network_gigabytes_per_s + gigabytes[1] / cluster.node_gigabytes_per_s
        return 1e3 * seconds + cluster.latency_us / 1e3

    saved_per_row = (layer.hidden_size + 2 * layer.inner_size) * layer.element_bytes * setting.is_training
    migration = decision.migration or Links.idle(1)
    return Cost(
        fullest_rank_over_mean=most * cluster.ranks / int(rows.sum()) if most else 1.0,
        compute_ms=most * 2 * layer.expert_elements * (2 * passes - 1) / (cluster.tflops * 1e9),
        rows_ms=sum(milliseconds(links, row_bytes) for links in row_calls),
        experts_ms=sum(milliseconds(links, expert_bytes) for links in decision.expert_calls),
        network_row_bytes=row_bytes * sum(int(links.network.sum()) for links in row_calls),
        network_expert_bytes=expert_bytes * sum(int(links.network.sum()) for links in decision.expert_calls),
        node_row_bytes=row_bytes * sum(int(links.node.sum()) for links in row_calls),
        node_expert_bytes=expert_bytes * sum(int(links.node.sum()) for links in decision.expert_calls),
        migration_bytes=expert_bytes * int(migration.network.sum() + migration.node.sum()),
        layer_memory_bytes=most * saved_per_row + decision.own_slots * expert_bytes,
        shared_memory_bytes=(decision.buffer_rows or most) * row_bytes + decision.shared_slots * expert_bytes,
    )


def _busiest(counts: Tensor) -> int:
    return max(int(counts.sum(0).max()), int(counts.sum(1).max()))
