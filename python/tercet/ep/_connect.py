"""Chooses a group's transport."""

import os
import warnings

import torch

from tercet.ep import _sharing
from tercet.ep._distributed import Distributed
from tercet.ep._geometry import Geometry
from tercet.ep._group import Group
from tercet.ep._lifelines import Lifelines
from tercet.ep._mapped import PeerMemory, SharedMemory
from tercet.ep._nodes import Nodes
from tercet.ep._transport import Transport
from tercet.ep._window import RowFormat, Window
from tercet.ep._wire import Wire

_CHOICES = ("auto", "memory", "distributed")


def transport_choice(given: str | None) -> str:
    name = "TERCET_EP_TRANSPORT" if given is None else "transport"
    choice = (os.environ.get(name, "").strip().lower() or "auto") if given is None else given
    if choice not in _CHOICES:
        raise ValueError(f"{name} must be one of {', '.join(_CHOICES)}, not {choice!r}")
    return choice


# A window made in inference mode could not be written outside it.
@torch.inference_mode(False)
def connect(group: Group, geometry: Geometry, row: RowFormat, choice: str) -> Transport:
    """Collective."""
    device = row.device

    def mapped(window: Window) -> Transport:
        if device.type == "cuda":
            return PeerMemory(window, group.timeout)
        return SharedMemory(window, group.timeout, Lifelines(group))

    def private_window() -> Window:
        return Window(geometry, group.rank, row, lambda size: torch.empty(1, size, dtype=torch.uint8, device=device))

    if group.size == 1:
        return mapped(private_window())
    if device.type == "cuda":
        _warn_of_idle_gpus(group, device)
    if choice != "distributed":
        nodes = _sharing.find_nodes(group) if choice == "auto" else ()
        try:
            window = Window(geometry, group.rank, row, lambda size: _sharing.share(group, size, device, nodes))
            return Nodes(window, Wire(group, device), nodes) if nodes else mapped(window)
        except _sharing.CannotShareError as error:
            if choice == "memory":
                raise
            warnings.warn(f"tercet.ep uses torch.distributed, as the ranks cannot share memory: {error}", stacklevel=4)
    return Distributed(private_window(), Wire(group, device))


def _warn_of_idle_gpus(group: Group, device: torch.device) -> None:
    gpus = group.gather("comparing GPUs", str(torch.cuda.get_device_properties(device).uuid))
    if len(set(gpus)) < min(group.size, torch.cuda.device_count()):
        message = "ranks take turns on one GPU while others are idle; call torch.cuda.set_device with the local rank"
        warnings.warn(message, stacklevel=5)
