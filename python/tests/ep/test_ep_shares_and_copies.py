"""Layers whose plans depend on more than the counts."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from ep_cases import Case
from ep_ranks import GLOO, GPU_NODES, NODES, PEER, SHARED, fill_new_tensors_with_nan, on, run_ranks
from torch.utils.checkpoint import checkpoint

from tercet import ep
from tercet.ep._reference import dense_experts, relative_error
from tercet.ep._traffic import Cargo

CASE = Case("skewed", (48, 48, 48, 48), experts=16, width=32)


def make_layer(device="cpu", **options):
    torch.manual_seed(0)
    sizes = (CASE.width, 16, CASE.experts, CASE.top_k, max(CASE.tokens))
    return ep.MoE(*sizes, router=False, device=device, dtype=type_on(device), **options)


def type_on(device):
    return torch.float32 if str(device) == "cpu" else torch.bfloat16


def assert_close(got, expected):
    if got.is_cpu:
        torch.testing.assert_close(got, expected.float())
    else:
        assert relative_error(got, expected.double()) <= 7e-3


def expert_bytes(layer):
    """That the whole group has moved."""
    traffic = next(iter(layer._engines.values())).channel.transport.traffic
    total = torch.tensor(traffic.network[Cargo.experts] + traffic.memory[Cargo.experts])
    dist.all_reduce(total)
    return int(total)


def batches(shift, device="cpu"):
    inputs = (CASE.inputs(rank, type_on(device)) for rank in range(4))
    return [[t.to(device) for t in (x, (ids + shift) % CASE.experts, weights)] for x, ids, weights in inputs]


def start_pass(rank, layer, shift, call=None):
    """Returns a function that runs the backward pass and compares all with a dense layer, and the plan."""
    device = layer.down.device
    x, ids, weights = batches(shift, device)[rank]
    output = (call or layer)(x.requires_grad_(), ids, weights)

    def finish():
        whole = make_layer(device, num_ep_ranks=1)
        everyone = [torch.cat(parts) for parts in zip(*batches(shift, device), strict=True)]
        expected = dense_experts(*everyone, whole.gate_up, whole.down, everyone[0])
        wanted = (expected.output, expected.x_gradient, expected.gate_up_gradient, expected.down_gradient)
        results = (output, *torch.autograd.grad(output, (x, layer.gate_up, layer.down), x.detach()))
        for got, all_ranks in zip(results, wanted, strict=True):
            assert_close(got, all_ranks.chunk(4)[rank])

    return finish, output.grad_fn.next_functions[0][0].plan


def give_shares(rank, backend):
    fill_new_tensors_with_nan()
    layer, loads = make_layer(**backend.options), []
    for shares in ([1, 1, 0.5, 1.5], torch.tensor([5, 5, 5, 1]), None):
        layer.shares = shares
        finish, plan = start_pass(rank, layer, 0)
        finish()
        loads.append(plan.load.sum(1).tolist())
        with pytest.raises(ValueError, match="max_tokens is 48"):
            layer(layer.down.new_ones(49, CASE.width))
    return loads


@on(SHARED, NODES, PEER, GPU_NODES)
def test_each_rank_computes_its_share(backend):
    for loads in run_ranks(4, backend, give_shares):
        assert loads == [[144, 144, 72, 216], [180, 180, 180, 36], [144] * 4]


def disagree_on_shares(rank, backend):
    layer = make_layer()
    layer.shares = [1, 1, 1, 0.9]
    start_pass(rank, layer, 0)
    layer.shares = [1, 1, 1, 0.8 if rank else 0.9]
    with pytest.raises(ep.CommunicationError, match="the same shares"):
        start_pass(rank, layer, 0)
    layer.shares = [1, 1, 1, 1000]
    assert copy.deepcopy(layer).shares == layer.shares
    with pytest.warns(UserWarning, match="more copies than a rank has slots"):
        finish, plan = start_pass(rank, layer, 0)
    finish()
    assert plan.load.sum(1).tolist() == [144] * 4


def test_shares_that_differ_or_cannot_be_met_are_reported():
    run_ranks(4, SHARED, disagree_on_shares)


def change_one_rank(rank, backend):
    layer = make_layer(**backend.options)
    start_pass(rank, layer, 0)
    layer.shares = None if rank else [3, 1, 1, 1]
    with pytest.raises(ep.CommunicationError, match="the same shares"):
        start_pass(rank, layer, 0)
    layer.shares = None
    block = contextlib.nullcontext() if rank else ep.keep_copies(layer)
    with block, pytest.raises(ep.CommunicationError, match="enter keep_copies and LowLatency together"):
        start_pass(rank, layer, 0)
    start_pass(rank, layer, 0)[0]()


@on(SHARED, NODES)
def test_a_change_on_one_rank_that_needs_new_memory_is_named_and_can_be_undone(backend):
    run_ranks(4, backend, change_one_rank)


def keep(rank, backend):
    fill_new_tensors_with_nan()
    layer = make_layer(**backend.options)
    inputs = batches(0, backend.device)[rank]
    with torch.no_grad(), ep.keep_copies(layer):
        first = layer(*inputs)
        if backend.device == "cpu":
            lent = expert_bytes(layer)
            assert_close(layer(*inputs), first)
            assert expert_bytes(layer) == lent > 0
        else:  # its kernels count no bytes, so the copies are spoilt, and must stay so
            for pool in next(iter(layer._keeping._pools.values())):
                pool[rank] = torch.nan
            spoilt = layer(*inputs).isnan().sum()
            dist.all_reduce(spoilt)
            assert spoilt > 0
    with torch.no_grad():
        layer.down *= 2
        with ep.keep_copies(layer):
            assert_close(layer(*inputs), 2 * first)
            layer.down /= 2
            with pytest.raises(RuntimeError, match="weights changed inside keep_copies"):
                layer(*inputs)

    for slots in (1, 3):  # too few, so some are evicted and some never kept
        with ep.keep_copies(layer, slots):
            passes = [start_pass(rank, layer, shift)[0] for shift in (0, 1, 5, 0, 9)]
            recomputed = start_pass(rank, layer, 3, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False))
            for finish in (*passes[:-1], recomputed[0]):
                finish()
        passes[-1]()


@on(SHARED, GLOO, NODES, PEER, GPU_NODES)
def test_kept_copies_are_not_sent_again_and_change_no_result(backend):
    run_ranks(4, backend, keep)


@pytest.mark.parametrize(
    ("model", "slots", "message"),
    [(torch.nn.Linear(1, 1), 1, "has no tercet.ep.MoE"), ([], 1, "must be a torch.nn.Module"), (None, 0, "slots")],
)
def test_a_bad_argument_of_keep_copies_is_named(model, slots, message):
    with pytest.raises((TypeError, ValueError), match=message), ep.keep_copies(model, slots):
        pass


def step_fused(layer):
    layer(*batches(0)[0]).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1, fused=True).step()


@pytest.mark.parametrize(
    ("mode", "change"),
    [
        (torch.enable_grad, step_fused),
        (torch.no_grad, lambda layer: layer.down.data[-1].neg_()),
        (torch.no_grad, lambda layer: layer.down[3, 0, 1].add_(1)),
        (torch.no_grad, lambda layer: setattr(layer, "down", torch.nn.Parameter(-layer.down))),
        (torch.inference_mode, lambda layer: layer.load_state_dict({k: -v for k, v in layer.state_dict().items()})),
    ],
)
def test_keep_copies_sees_each_way_of_changing_the_weights(mode, change):
    with mode():
        layer = make_layer()
        with ep.keep_copies(layer):
            layer(*batches(0)[0])
            change(layer)
            with pytest.raises(RuntimeError, match="weights changed"):
                layer(*batches(0)[0])


@pytest.mark.gpu
def test_on_a_gpu_a_quiet_change_shows_by_the_end_of_the_block():
    layer, inputs = make_layer("cuda"), batches(0, "cuda")[0]
    with pytest.raises(RuntimeError, match="weights changed"), ep.keep_copies(layer):  # noqa: PT012
        layer(*inputs)
        layer.down.data.neg_()
        layer(*inputs)


def test_keep_copies_does_not_nest():
    layer = make_layer()
    with ep.keep_copies(layer), pytest.raises(RuntimeError, match="already"), ep.keep_copies(layer):
        pass
