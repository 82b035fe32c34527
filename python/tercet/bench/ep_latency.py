"""Short calls on one GPU, each replayed as a CUDA graph: planning for large groups, and decoding."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tercet import ep
from tercet.bench import ep_cases, measure
from tercet.bench.ep_layer import Rank
from tercet.bench.ep_virtual import Arena, VirtualGroup, VirtualTransport, in_lockstep, virtual_channels
from tercet.ep import _plan
from tercet.ep._channel import Channel
from tercet.ep._decoder import Decoder
from tercet.ep._engine import Experts, Manner
from tercet.ep._engines import LayerShape, shape_of_seats
from tercet.ep._geometry import Geometry
from tercet.ep._group import Group
from tercet.ep._placement import even_nodes, planning_window
from tercet.ep._planner import Planner
from tercet.ep._protocol import Call
from tercet.ep._transport import Step
from tercet.ep._window import RowFormat

PLANNED_RANKS = (8, 16, 32, 64, 128, 256)
RANKS_PER_NODE = 8
HELD_SLOTS = 4
DECODE_TOKENS = 128

_DECODE_SLOTS = 2
_REPLAYS = 21
_DTYPE = torch.bfloat16


def graph_us(call: Callable[[], object], device: torch.device) -> float:
    call()
    torch.cuda.empty_cache()  # of earlier graphs; a capture cannot free it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would collect garbage, for longer than this takes
        graph.capture_begin()
        call()
        graph.capture_end()
    return 1e3 * measure.median_ms(graph.replay, device, _REPLAYS)


def planning_us(shape: LayerShape, ranks: int, device: torch.device, seed: int) -> Iterator[float]:
    """From ids to destinations: as one node, with nodes, and with nodes and the copies of the step before."""
    generator = torch.Generator(device).manual_seed(seed)
    popularity = torch.randn(shape.num_experts, device=device, generator=generator).exp().expand(shape.max_tokens, -1)

    def draw_ids() -> Tensor:
        return torch.multinomial(popularity, shape.top_k, generator=generator).int()

    def count(ids: Tensor) -> Tensor:
        return torch.bincount(ids.flatten(), minlength=shape.num_experts)

    ids = draw_ids()
    before = torch.stack([count(draw_ids()) for _ in range(ranks)])
    held = ep.plan(before, ranks_per_node=RANKS_PER_NODE).experts_to_copy[:, :HELD_SLOTS].int().contiguous()
    sizes = {"ranks": ranks, "experts": shape.num_experts, "tokens": shape.max_tokens, "top_k": shape.top_k}
    window = planning_window(Geometry.of(**sizes, padding=128, tolerance=0.0), 0, device)
    window.counts[:, : shape.num_experts] = torch.stack([count(draw_ids()) for _ in range(ranks)])
    channel = Channel(Group(None, 1, None), VirtualTransport(window))
    step = Step(Call.dispatch.tag(), _plan.blank_plan(window, len(ids)), is_planning=True)
    nodes = even_nodes(ranks, RANKS_PER_NODE)
    for planner in (Planner(), Planner(nodes), Planner(nodes, held=held)):
        yield graph_us(functools.partial(channel.make_plan, step, ids, planner), device)
    channel.check()


class DecodeTimes(NamedTuple):
    """The slowest rank's, in microseconds."""

    planned_exchange: float
    exchange: float
    planned_layer: float
    layer_without_copies: float
    layer: float
    copies: int


def decode_times(shape: LayerShape, ids: Tensor, experts: Experts, slots: Arena) -> DecodeTimes:
    """`ids` is [2, ranks, tokens, top_k]. The first step chooses the copies, and the second is timed."""
    shape, device, ranks = dataclasses.replace(shape, max_tokens=DECODE_TOKENS), ids.device, ids.shape[1]
    earlier, batches = ([ep_cases.draw_batch(shape, own, _DTYPE) for own in step] for step in ids)
    planned = VirtualGroup(shape, batches, [experts] * ranks, slots).ranks

    def planned_exchange(rank: Rank) -> None:
        rank.make_plan()
        rows = rank.engine.channel.window.rows
        rank.engine.channel.combine(rank.plan, (rows, None), (torch.empty_like(rank.batch.x), None))

    def planned_layer(rank: Rank) -> None:
        rank.engine.forward(*rank.batch[:3], experts, Manner("swiglu"), keep=False)

    channels = virtual_channels(
        ranks, shape_of_seats(ranks, shape, _DECODE_SLOTS), RowFormat(shape.hidden_size, _DTYPE, device)
    )
    memory = Arena(ranks, device)
    decoders = [Decoder(channel, shape.num_experts, shape.inner_size, memory.allocator()) for channel in channels]
    replicas = [decoder.make_replicas() for decoder in decoders]

    def layer(rank: int) -> None:
        decoders[rank].forward(*batches[rank][:3], experts, "swiglu", replicas[rank])

    def exchange(rank: int, given: list[ep_cases.Batch] = batches) -> None:
        plan = decoders[rank].dispatch(*given[rank][:3], replicas[rank])
        decoders[rank].combine(plan, torch.empty_like(batches[rank].x))

    def slowest(call: Callable[[int], object]) -> float:
        return max(graph_us(functools.partial(call, rank), device) for rank in range(ranks))

    def rebalance(rank: int) -> None:
        replicas[rank].seen.zero_()
        exchange(rank, earlier)
        decoders[rank].rebalance(experts, replicas[rank], sends_all=False)
        exchange(rank)

    in_lockstep(channels, exchange)
    without_copies = slowest(layer)
    in_lockstep(channels, rebalance)
    times = (
        slowest(lambda r: planned_exchange(planned[r])),
        slowest(exchange),
        slowest(lambda r: planned_layer(planned[r])),
    )
    return DecodeTimes(*times, without_copies, slowest(layer), int((replicas[0].routes.held.experts >= 0).sum()))
