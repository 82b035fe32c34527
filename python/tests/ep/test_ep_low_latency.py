"""The mode for decoding."""

import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
from ep_cases import CASES, LIMITS, Case
from ep_ranks import (
    GLOO,
    GPU_NODES,
    NCCL,
    NODES,
    PEER,
    SHARED,
    fill_new_tensors_with_nan,
    on,
    on_each_device,
    run_ranks,
)

from tercet import ep
from tercet.ep._reference import dense_experts, relative_error
from tercet.ep._routes import COUNT_SCALE, Routes
from tercet.ep._traffic import Cargo

HOT = Case("one hot expert", (128, 128, 128, 128), experts=8, top_k=2, routing="one expert", width=64)


def make_layer(backend, case, **options):
    dtype = torch.bfloat16 if backend.device == "cuda" else torch.float32
    return case.layer(24, **{"dtype": dtype, "tolerance": 0.0} | backend.options | options)


def inputs_of(layer, case, rank):
    return [t.to(layer.down.device) for t in case.inputs(rank, layer.down.dtype)]


def assert_right(output, whole, inputs):
    expected = dense_experts(*inputs, whole.gate_up, whole.down, inputs[0]).output
    assert relative_error(output, expected) <= LIMITS[output.dtype]


def rows_here(layer, inputs):
    """How many pairs this rank computes."""
    decoder = layer._latest_decoder
    decoder.channel.window.weights.zero_()  # no peer writes there before the next barrier
    layer(*inputs)
    return int(decoder.channel.window.weights.count_nonzero())


@torch.no_grad()
def decode_every_case(rank, backend):
    fill_new_tensors_with_nan()
    for index, case in enumerate(given.for_ranks(dist.get_world_size()) for given in CASES):
        layer, whole = make_layer(backend, case), make_layer(backend, case, num_ep_ranks=1)
        inputs = inputs_of(layer, case, rank)
        with ep.LowLatency(layer, max(1, *case.tokens), slots=index % 3, period=1):
            outputs = [layer(*inputs) for _ in range(3)]
        layer.check()
        for output in outputs:
            assert_right(output, whole, inputs)
        if backend == PEER:  # before any copy is made, the sums are those of a plan that makes none
            assert torch.equal(outputs[0], make_layer(backend, case, tolerance=math.inf)(*inputs)), case.name


@on(SHARED, GLOO, NODES, PEER, NCCL, GPU_NODES)
def test_it_matches_a_dense_layer_before_and_after_rebalancing(backend):
    run_ranks(3, backend, decode_every_case)


@on_each_device
def test_it_runs_alone(backend):
    run_ranks(1, backend, decode_every_case)


@torch.no_grad()
def keep_a_hot_expert(rank, backend):
    layer, whole = make_layer(backend, HOT), make_layer(backend, HOT, num_ep_ranks=1)
    inputs, decoding = inputs_of(layer, HOT, rank), ep.LowLatency(layer, period=None)
    with torch.inference_mode(), decoding:
        layer(*inputs)
        loads = [rows_here(layer, inputs)]
    decoding.rebalance()
    traffic = layer._latest_decoder.channel.transport.traffic
    lent = traffic.memory[Cargo.experts]
    for _ in range(2):
        assert_right(layer(*inputs), whole, inputs)  # a prompt, between two steps
        with decoding:
            assert_right(layer(*inputs), whole, inputs)
            loads.append(rows_here(layer, inputs))
        decoding.rebalance()
        decoding.rebalance()
    assert traffic.memory[Cargo.experts] == lent

    for model in (layer, whole):
        model.down.neg_()
    with decoding:
        with pytest.raises(RuntimeError, match="weights_changed=True"):
            layer(*inputs)
        with pytest.raises(RuntimeError, match="weights_changed=True"):
            decoding.rebalance()
        decoding.rebalance(weights_changed=True)
        assert_right(layer(*inputs), whole, inputs)
        loads.append(rows_here(layer, inputs))
    layer.check()
    return loads


@on_each_device
def test_copies_of_a_hot_expert_are_sent_once_and_share_its_load(backend):
    before, *after = zip(*run_ranks(4, backend, keep_a_hot_expert), strict=True)
    assert before == (0, 0, 0, 1024)
    for loads in after:
        assert sum(loads) == 1024
        assert max(loads) <= 1.2 * 256


@torch.no_grad()
def replay(rank, backend):
    layer, whole = make_layer(backend, HOT), make_layer(backend, HOT, num_ep_ranks=1)
    inputs, graph = inputs_of(layer, HOT, rank), torch.cuda.CUDAGraph()
    with ep.LowLatency(layer, period=None) as decoding:
        layer(*inputs)
        with torch.cuda.graph(graph):
            output = layer(*inputs)
    for expert in (7, 0, 3):
        inputs[1].fill_(expert)
        for _ in range(2):
            inputs[0].normal_()
            graph.replay()
            assert_right(output, whole, inputs)
            decoding.rebalance()
    layer.check()
    with decoding:
        return rows_here(layer, inputs)


@on(PEER)
def test_a_cuda_graph_follows_the_rebalancing(backend):
    assert max(run_ranks(4, backend, replay)) <= 1.2 * 256


@torch.no_grad()
def send_bad_input(rank, backend):
    case = Case("few", (4, 4), experts=4, top_k=2)
    layer = make_layer(backend, case)
    x, ids, weights = inputs_of(layer, case, rank)
    with ep.LowLatency(layer, 3):
        for bad_id in (4, -2, 1000):
            ids[2, 1] = bad_id if rank else 0
            with pytest.raises(ValueError, match=f"rank 1 sent token 2 to expert id {bad_id}, .* from 0 to 3"):  # noqa: PT012
                layer(x[:3], ids[:3], weights[:3])
                layer.check()
        with torch.enable_grad(), pytest.raises(RuntimeError, match="no backward pass"):
            layer(x[:2], ids[:2], weights[:2])
        assert layer(x[:2], ids[:2], weights[:2]).isfinite().all()
        with pytest.raises((ValueError, ep.CommunicationError), match="rank 1 has 4, and LowLatency's max_tokens is 3"):  # noqa: PT012
            layer(*(t[: 2 + 2 * rank] for t in (x, ids, weights)))
            layer.check()


@on_each_device
def test_bad_input_is_named_on_every_rank(backend):
    run_ranks(2, backend, send_bad_input)


@torch.no_grad()
def disagree(rank, backend):
    layer, whole = make_layer(backend, HOT, timeout=20), make_layer(backend, HOT, num_ep_ranks=1)
    inputs, decodings = inputs_of(layer, HOT, rank), [ep.LowLatency(layer, period=3) for _ in range(2)]
    for decoding in decodings:
        with decoding:
            layer(*inputs)
        decoding.rebalance()

    with decodings[0]:
        for call in range(12):  # a skipped call at each place in the period
            with pytest.raises((ValueError, ep.CommunicationError), match="max_tokens is 128"):
                layer(*(t.repeat(1 + (rank == call % 2), 1) for t in inputs))
            assert_right(layer(*inputs), whole, inputs)
        with torch.autocast("cpu", torch.float16, rank == 1), pytest.raises(Exception, match="float16"):
            layer(*inputs)
    decodings[0].rebalance()
    with decodings[rank], pytest.raises(ep.CommunicationError, match="LowLatency together"):
        layer(*inputs)
    if backend.transport != "shared":  # where they wait in different places, until the deadline
        layer(*inputs)
        block = decodings[0] if rank else contextlib.nullcontext()
        with block, pytest.raises(ep.CommunicationError, match="LowLatency together"):
            layer(*inputs)

    whole.down[4:].neg_()
    if rank == 1:
        layer.down.neg_()
    with pytest.raises(ep.CommunicationError, match="the same weights_changed"):
        decodings[0].rebalance(weights_changed=rank == 1)
    with decodings[0]:
        with pytest.raises(RuntimeError, match="copies are stale"):
            layer(*inputs)
        decodings[0].rebalance(weights_changed=True)
        assert_right(layer(*inputs), whole, inputs)


@on(SHARED, GLOO)
def test_ranks_that_disagree_hear_of_it_and_stay_in_step(backend):
    run_ranks(2, backend, disagree)


@torch.no_grad()
def change_type_and_weights(rank, backend):
    layer = make_layer(backend, HOT)
    inputs, decoding = inputs_of(layer, HOT, rank), ep.LowLatency(layer, period=None)
    with decoding:
        layer(*inputs)
        decoding.rebalance()
        load, decoder = rows_here(layer, inputs), layer._latest_decoder
        if backend.device == "cpu":
            with torch.autocast("cpu"):
                layer(*inputs)
            layer._latest_decoder = decoder
            assert rows_here(layer, inputs) == load < 512
    assert not next(iter(copy.deepcopy(decoding)._layers.values())).typed
    layer.down.data.neg_()  # which leaves the version alone
    with pytest.raises(RuntimeError, match="copies are stale"), decoding:
        layer(*inputs)


@on_each_device
def test_copies_outlast_another_type_and_a_hidden_change_is_raised_within_the_block(backend):
    run_ranks(4, backend, change_type_and_weights)


@torch.no_grad()
def be_left_in_the_first_of_two(rank, backend):
    layer = make_layer(backend, HOT)
    inputs, decodings = inputs_of(layer, HOT, rank), [ep.LowLatency(layer, tokens) for tokens in (128, 256)]
    for decoding in decodings:
        with decoding:
            layer(*inputs)
    if rank == 0:
        for decoder in layer._decoders:
            decoder.channel.transport._timeout = 1.0  # rank 1 never comes
        with decodings[0], pytest.raises(ep.CommunicationError):
            layer(*inputs)
        with pytest.raises(ep.CommunicationError, match="rank 1"):
            layer.check()


def test_check_covers_every_mode_that_is_in_use():
    run_ranks(2, SHARED, be_left_in_the_first_of_two)


def test_routes_lead_only_to_seats_that_hold_the_expert():
    for seed in range(60):
        generator = torch.Generator().manual_seed(seed)
        ranks, experts, least = (int(torch.randint(1, most, (), generator=generator)) for most in (12, 60, 40))
        homed = math.ceil(experts / ranks)
        routes = Routes(ranks, experts, 1 + seed % min(3, homed), least, torch.device("cpu"))
        seats = torch.nn.functional.pad(
            torch.arange(ranks * homed).view(ranks, homed), (0, routes.held.experts.shape[1]), value=-1
        )
        for _ in range(4):
            counts = (2 * torch.randn(experts, generator=generator)).exp().mul(20 * COUNT_SCALE).int().expand(ranks, -1)
            arrivals = routes.rebalance(counts, ())
            seats[:, homed:] = torch.where(arrivals >= 0, arrivals, seats[:, homed:])
            assert (seats.flatten()[routes.table] == torch.arange(experts)[:, None]).all(), seed


@pytest.mark.parametrize(("hot_rows", "copies"), [(200, 0), (4000, 3)])
def test_an_expert_is_copied_only_if_its_rows_take_longer_than_reading_it(hot_rows, copies):
    counts = torch.full((4, 16), 2 * COUNT_SCALE, dtype=torch.int32)
    counts[:, 5] = hot_rows * COUNT_SCALE // 4
    arrivals = Routes(4, 16, 2, 128, torch.device("cpu")).rebalance(counts, ())
    assert arrivals[arrivals >= 0].tolist() == [5] * copies


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_tokens": 513}, "from 1 to 512"), ({"slots": -1}, "from 0"), ({"period": 0}, "period must be from 1")],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ep.LowLatency(ep.MoE(8, 8, 2, 1), **options)


def test_it_does_not_nest():
    layer = ep.MoE(8, 8, 2, 1)
    with ep.LowLatency(layer), pytest.raises(RuntimeError, match="already"), ep.LowLatency(layer):
        pass
