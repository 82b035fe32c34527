"""Which GPU a worker takes. Each has an agent of its own, so its local rank does not say."""

import collections
import json
import os
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch._C._distributed_c10d import Store

from tercet import machine

_FAULT = re.compile(r"(CUDA error|cuDNN error|CUDA failed to|cudaSetDevice:).*")  # PyTorch's words, then our kernels'


class Wish(NamedTuple):
    visible: Sequence[str]  # the UUIDs of the GPUs that a rank can use
    preferred: int


def assign(wishes: Sequence[Wish]) -> list[str]:
    """Each rank gets the GPU that it prefers, if no earlier rank has that one. The rest get the least used."""
    chosen: dict[int, str] = {}
    for rank, (visible, preferred) in enumerate(wishes):
        if preferred < len(visible) and visible[preferred] not in chosen.values():
            chosen[rank] = visible[preferred]
    for rank, (visible, _) in enumerate(wishes):
        if rank not in chosen:
            users = collections.Counter(chosen.values())
            chosen[rank] = min(visible, key=users.__getitem__)
    return [chosen[rank] for rank in range(len(wishes))]


def take(device: torch.device, preferred: int, store: Store, rank: int, size: int) -> tuple[torch.device, bool]:
    """Collective. This rank's device, which becomes the current one, and whether all ranks have a GPU each."""
    count = torch.cuda.device_count() if device.type == "cuda" else 0
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    store.set(f"tercet-gpus/{rank}", json.dumps(Wish(visible, preferred)))
    wishes = [Wish(*json.loads(text)) for text in store.multi_get([f"tercet-gpus/{peer}" for peer in range(size)])]
    if len(without := [peer for peer, wish in enumerate(wishes) if not wish.visible]) == size:
        return device, False
    if without:
        raise ValueError(f"rank {without[0]} is on the CPU while others are on GPUs; give all the same --device")
    chosen = assign(wishes)
    device = torch.device("cuda", visible.index(chosen[rank]))
    torch.zeros(1, device=device)  # set_device would make the context with the GIL held, which silences the watch
    torch.cuda.set_device(device)
    return device, len(set(chosen)) == size


def work_in_a_fork() -> bool:
    """They do not once this process has started CUDA, which an import may do. Asking here would start it too."""
    if not (child := os.fork()):
        status = 1
        try:
            warnings.simplefilter("ignore")
            status = int(machine.why_no_gpu() is not None)
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def fault_in(error: Exception) -> str | None:
    """What the GPU reported, if that is the cause. Such an error lasts as long as its process."""
    found = _FAULT.search(str(error)) if isinstance(error, RuntimeError | OSError) else None
    return found[0] if found else None
