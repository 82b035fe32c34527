"""Recent weights and moments in host memory: each rank's piece on its own node, and on the next one.

The pieces of one step make a generation. Restarted workers take the newest of which every piece is still somewhere."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from tercet.train.elastic.host_memory import Slot
from tercet.train.logs import last_note
from tercet.train.loop import Trainer
from tercet.train.pieces import Extent, LiveState, Piece
from tercet.train.progress import Progress
from tercet.train.ranks import Ranks

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Generation:
    name: int  # when the first rank began it
    pieces: list[Piece]
    progress: Progress


def guardians(nodes: Sequence[int]) -> list[int | None]:
    """Given each rank's node, the rank of the next node that keeps a copy of its piece."""
    members: dict[int, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    if len(members) == 1:
        return [None] * len(nodes)
    ring = list(members.values())
    pairs = zip(ring, ring[1:] + ring[:1], strict=True)
    chosen = {rank: following[place % len(following)] for own, following in pairs for place, rank in enumerate(own)}
    return [chosen[rank] for rank in range(len(nodes))]


class Replicas:
    """Every rank must call each method. `run` tells one run's replicas from another's."""

    def __init__(self, slots: Sequence[Slot], ranks: Ranks, node: int, run: str) -> None:
        self._slots, self._ranks, self._run = list(slots), ranks, run  # the first slot is the one to write next
        self._guardians = guardians(ranks.everyone(node))
        self._may_pin = True
        self.are_any_left = False

    def newest(self, steps: range) -> Generation | None:
        own = {index["name"]: index for slot in self._slots if (index := self._index(slot))}
        lists = self._ranks.everyone([{**index, "progress": None} for index in own.values()])
        found: dict[tuple[int, int, int], dict[int, Piece]] = {}
        for rank, indexes in enumerate(lists):
            for index in indexes:
                pieces = found.setdefault((index["steps"], index["name"], index["ranks"]), {})
                for owner, extent in index["pieces"]:
                    pieces[owner] = Piece(
                        Extent(*extent), [*pieces[owner].holders, rank] if owner in pieces else [rank]
                    )
        self.are_any_left = any(step > steps.start for step, _, _ in found)
        whole = [key for key, pieces in found.items() if key[0] in steps and len(pieces) == key[2]]
        if not whole:
            return None
        _, name, size = newest = max(whole)
        pieces_in_order = [found[newest][owner] for owner in range(size)]
        teller = pieces_in_order[0].holders[0]
        progress: dict[str, Any] = self._ranks.everyone(own[name]["progress"] if self._ranks.rank == teller else {})[
            teller
        ]
        return Generation(name, pieces_in_order, Progress(**progress))

    def restore(self, generation: Generation, trainer: Trainer) -> None:
        held = {}
        for slot in list(self._slots):
            if (index := self._index(slot)) and index["name"] == generation.name:
                parts = slot.numbers().split([Extent(*extent).size for _, extent in index["pieces"]])
                held = {owner: part for (owner, _), part in zip(index["pieces"], parts, strict=True)}
                self._spare(slot)
        trainer.steps_done = generation.progress.steps
        LiveState(trainer, self._ranks).load(generation.pieces, held)

    def write(self, trainer: Trainer, progress: Progress) -> None:
        """It returns once all ranks have finished, so the generation before is never needed again."""
        ranks, slot, state = self._ranks, self._slots[0], LiveState(trainer, self._ranks)
        times, extents = zip(*ranks.everyone((time.time_ns(), state.own_extent())), strict=True)
        wards = [owner for owner, guardian in enumerate(self._guardians) if guardian == ranks.rank]
        sizes = [extents[owner].size for owner in (ranks.rank, *wards)]
        own, *others = slot.begin(sum(sizes)).split(sizes)
        if trainer.device.type == "cuda" and self._may_pin:
            self._pin(slot)
        transfers = [dist.irecv(part, owner, ranks.patient_world) for owner, part in zip(wards, others, strict=True)]
        state.pack(extents[ranks.rank], own)
        if (guardian := self._guardians[ranks.rank]) is not None:
            transfers.append(dist.isend(own, guardian, ranks.patient_world))
        for transfer in filter(None, transfers):
            transfer.wait()
        generation = {"version": _VERSION, "run": self._run, "name": times[0], "steps": progress.steps}
        pieces = [[owner, extents[owner]] for owner in (ranks.rank, *wards)]
        slot.commit({**generation, "ranks": ranks.size, "pieces": pieces, "progress": dataclasses.asdict(progress)})
        ranks.wait()
        self._spare(slot)

    def _pin(self, slot: Slot) -> None:
        try:
            slot.pin()
        except OSError as error:
            self._may_pin = False
            last_note(f"rank {self._ranks.rank} cannot page-lock its replicas, so they take longer: {error}")

    def _index(self, slot: Slot) -> dict[str, Any] | None:
        index = slot.index()
        return index if index and (index["version"], index["run"]) == (_VERSION, self._run) else None

    def _spare(self, slot: Slot) -> None:
        self._slots.remove(slot)
        self._slots.append(slot)
