"""Balanced expert parallelism: MoonEP's interface, the planner under it, and a layer over it. See docs/ep.md."""

from tercet.ep import buffer
from tercet.ep._buffer import Buffer
from tercet.ep._errors import CommunicationError
from tercet.ep._low_latency import LowLatency
from tercet.ep._moe import MoE, keep_copies
from tercet.ep._placement import Placement, plan
from tercet.ep._plan import MoonEPCommPlan

__all__ = [
    "Buffer",
    "CommunicationError",
    "LowLatency",
    "MoE",
    "MoonEPCommPlan",
    "Placement",
    "buffer",
    "keep_copies",
    "plan",
]
