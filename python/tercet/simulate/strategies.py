"""Ways to place one layer's pairs. Each is called with the layer's steps in order."""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tercet.ep import _plan
from tercet.ep._arithmetic import HOPPER_PADDING
from tercet.ep._geometry import Geometry
from tercet.ep._held import Held
from tercet.ep._placement import even_nodes, planning_window
from tercet.ep._planner import Planner
from tercet.ep._protocol import NOWHERE
from tercet.ep._routes import Routes, mean_call
from tercet.simulate.cluster import Cluster
from tercet.simulate.links import Links, count_values, expert_links, look_up

DECODING = "LowLatency"


@dataclasses.dataclass(frozen=True)
class Setting:
    cluster: Cluster
    experts: int
    is_training: bool
    spare_slots: int
    period: int
    tolerance: float

    @property
    def homed(self) -> int:
        return -(-self.experts // self.cluster.ranks)


class Decision(NamedTuple):
    destinations: list[Tensor]  # for each rank, the rank of each pair or -1
    expert_calls: Sequence[Links] = ()  # those that the step waits for
    migration: Links | None = None
    own_slots: int = 0  # for experts beyond a rank's share, in this layer
    shared_slots: int = 0  # the same, for all layers together
    buffer_rows: int | None = None  # if it has room for more than the fullest rank's


class Strategy(Protocol):
    def decide(self, ids: Sequence[Tensor]) -> Decision: ...


class Unbalanced:
    def __init__(self, setting: Setting) -> None:
        self._homes = torch.arange(setting.experts) // setting.homed

    def decide(self, ids: Sequence[Tensor]) -> Decision:
        return Decision([look_up(self._homes, own) for own in ids])


class Periodic:
    """In the manner of EPLB: hot experts get replicas, and all are packed anew, by the load of the last period."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._spare = min(setting.spare_slots, setting.experts - setting.homed)
        self._holders = [[expert // setting.homed] for expert in range(setting.experts)]
        self._history: list[Tensor] = []

    def decide(self, ids: Sequence[Tensor]) -> Decision:
        setting, migration = self._setting, None
        load = count_values(ids, setting.experts).sum(0)
        if len(self._history) in (0, setting.period):  # its first placement knows the first step beforehand
            before, self._holders = self._holders, self._pack(torch.stack(self._history or [load]).sum(0).tolist())
            moves = ((e, before[e][0], r) for e, ranks in enumerate(self._holders) for r in ranks if r not in before[e])
            migration = expert_links(setting.cluster, moves) if self._history else None
            self._history = []
        self._history.append(load)

        counts = torch.tensor([len(ranks) for ranks in self._holders])
        firsts, holders = counts.cumsum(0) - counts, torch.tensor([rank for ranks in self._holders for rank in ranks])
        destinations = []
        for source, own in enumerate(ids):  # tokens take an expert's replicas in turn
            places = firsts[own] + (source + torch.arange(len(own))[:, None]) % counts[own]
            destinations.append(holders[places].masked_fill(own < 0, -1))
        replicas = ((expert, ranks[0], rank) for expert, ranks in enumerate(self._holders) for rank in ranks[1:])
        # Replicas' gradients go to the first, and their sum comes back.
        calls = [expert_links(setting.cluster, replicas)] * 2 * setting.is_training
        return Decision(destinations, calls, migration, own_slots=self._spare)

    def _pack(self, load: Sequence[int]) -> list[list[int]]:
        ranks, room = self._setting.cluster.ranks, self._setting.homed + self._spare
        replicas = [1] * len(load)
        heaviest = sorted((-float(pairs), expert) for expert, pairs in enumerate(load))
        for _ in range(min(ranks * room, ranks * len(load)) - len(load)):
            expert = heapq.heappop(heaviest)[1]
            replicas[expert] += 1
            if replicas[expert] < ranks:
                heapq.heappush(heaviest, (-load[expert] / replicas[expert], expert))

        holders: list[list[int]] = [[] for _ in load]
        lightest = [(0.0, rank, room) for rank in range(ranks)]
        for expert in sorted(range(len(load)), key=lambda expert: -load[expert] / replicas[expert]):
            chosen = [heapq.heappop(lightest) for _ in range(min(replicas[expert], len(lightest)))]
            for pairs, rank, left in chosen:
                holders[expert].append(rank)
                if left > 1:
                    heapq.heappush(lightest, (pairs + load[expert] / len(chosen), rank, left - 1))
        return holders


class Balanced:
    """The planner that the layer uses, run for each rank in turn."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        ranks, slots = setting.cluster.ranks, min(setting.spare_slots, setting.homed)
        self._held = (
            Held.nothing(ranks, slots, torch.device("cpu")) if slots and ranks > 1 and not setting.is_training else None
        )

    def decide(self, ids: Sequence[Tensor]) -> Decision:
        setting, cluster, before = self._setting, self._setting.cluster, self._held
        sizes = {"ranks": cluster.ranks, "experts": setting.experts, "top_k": ids[0].shape[1]}
        geometry = Geometry.of(**sizes, tokens=max(1, *map(len, ids)), padding=1, tolerance=setting.tolerance)
        planner = Planner(even_nodes(cluster.ranks, cluster.ranks_per_node), held=before.experts if before else None)
        counts, destinations = count_values(ids, setting.experts), []
        for rank, own in enumerate(pairs.contiguous() for pairs in ids):
            window = planning_window(geometry, rank, torch.device("cpu"))
            plan = planner.blank_plan(window, len(own))
            _plan.count_pairs(window, plan, own)
            window.counts[:, : setting.experts] = counts
            planner.place(window, plan, own)
            dst = plan.dst.view_as(own)
            destinations.append((torch.where(dst < 0, ~dst, dst) // plan.NvS).masked_fill(dst == NOWHERE, -1))

        shared_slots = setting.homed * (cluster.ranks > 1)
        if before is None:  # lent for each pass, and then their gradients come home
            calls = [_copy_links(setting, plan.experts_to_copy)] * (3 if setting.is_training else 1)
            return Decision(destinations, calls, shared_slots=shared_slots)
        self._held = held = before.after(plan.experts_to_copy, plan.load)
        tables = (held.arrivals_since(before), held.overflow(plan))
        calls = [_copy_links(setting, table) for table in tables if table.max() >= 0]
        return Decision(destinations, calls, own_slots=held.experts.shape[1], shared_slots=shared_slots)


class Routed:
    """The routes of `LowLatency`, which follow the load of the last period."""

    def __init__(self, setting: Setting, least_rows: int = HOPPER_PADDING) -> None:
        self._setting, ranks = setting, setting.cluster.ranks
        self._slots = min(setting.spare_slots, setting.homed) * (ranks > 1)
        self._routes = Routes(ranks, setting.experts, self._slots, least_rows, torch.device("cpu"))
        self._history: list[Tensor] = []

    def decide(self, ids: Sequence[Tensor]) -> Decision:
        setting, cluster, migration = self._setting, self._setting.cluster, None
        if len(self._history) == setting.period:
            counts = mean_call(torch.stack(self._history).sum(0), torch.tensor(setting.period))
            if self._slots and counts.any():
                nodes = even_nodes(cluster.ranks, cluster.ranks_per_node)
                migration = _copy_links(setting, self._routes.rebalance(counts, nodes))
            self._history = []
        self._history.append(count_values(ids, setting.experts))
        seats = (self._routes.seats_of(own, rank) for rank, own in enumerate(ids))
        destinations = [own // (setting.homed + self._slots) for own in seats]
        room = cluster.ranks * max(own.numel() for own in ids)
        return Decision(destinations, (), migration, own_slots=self._slots, buffer_rows=room)


def strategies_for(setting: Setting) -> dict[str, Strategy]:
    always: dict[str, Strategy] = {
        "no balancing": Unbalanced(setting),
        "periodic": Periodic(setting),
        "Tercet": Balanced(setting),
    }
    return {**always, **({} if setting.is_training else {DECODING: Routed(setting)})}


def _copy_links(setting: Setting, table: Tensor) -> Links:
    copies = ((e, e // setting.homed, rank) for rank, row in enumerate(table.tolist()) for e in row if e >= 0)
    return expert_links(setting.cluster, copies)
