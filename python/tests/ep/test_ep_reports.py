"""Faults that users have reported in other libraries of this kind, each at a small input that would expose it."""

import gc
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ep_cases import make_pool
from ep_ranks import PEER, fill_new_tensors_with_nan, on, on_each_device, on_every_transport, run_ranks

from tercet import ep
from tercet.ep._reference import dense_experts, relative_error

WITHOUT_ASSERTIONS = """
import torch
from tercet.ep import Buffer
buffer = Buffer(4, 128, 1, 2, 1, device="cpu")
x, ids = torch.ones(4, 128, dtype=torch.bfloat16), torch.zeros(4, 1, dtype=torch.int32)
for arguments in ((x, None, ids.long()), (x[:3], None, ids)):
    try:
        buffer.dispatch(*arguments)
    except (TypeError, ValueError) as error:
        print(error)
"""


def tokens(count, backend, width=128):
    return torch.randint(-9, 9, (count, width), device=backend.device).bfloat16()


def ids_of(values, backend, top_k=1):
    return torch.tensor(values, dtype=torch.int32, device=backend.device).view(-1, top_k)


def test_moonep_1_checks_survive_optimised_python(tmp_path):
    # Only asserts go: with -O itself, Python would first compile all of PyTorch again.
    script = f"import sys, torch; sys.pycache_prefix = {str(tmp_path)!r}; import importlib.machinery as m\n"
    script += (
        "m.SourceFileLoader.source_to_code = lambda _, data, path, *a, **k: compile(data, path, 'exec', optimize=1)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script + WITHOUT_ASSERTIONS], capture_output=True, text=True, check=True
    )
    assert printed.stdout.splitlines() == [
        "topk_experts_sk must be torch.int32, not torch.int64",
        "topk_experts_sk must be [3, 1], not [4, 1]",
    ]


def ask_for_too_much(rank, backend):
    def use_a_small_buffer():
        buffer = ep.Buffer(2, 128, 1, 2, 2, device=backend.device)
        x = tokens(2, backend)
        rows, _, _, plan = buffer.dispatch(x, None, ids_of([0, 0], backend))
        assert torch.equal(buffer.combine(plan, rows)[0], x)
        buffer.destroy()

    def resources():
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir())), Path("/proc/self/maps").read_text().count("tercet-ep")

    use_a_small_buffer()
    before = resources()
    for _ in range(3):
        with pytest.raises(RuntimeError, match=f"rank 0: cannot allocate {2**46} bytes"):
            ep.buffer.create_nvl_dist_tensor([2**46], torch.uint8, rank, 2, device=backend.device)
        use_a_small_buffer()
    assert resources() == before
    if backend.device == "cuda":  # more than the GPU has, unless each is freed
        for _ in range(torch.cuda.mem_get_info()[1] // 2**31 + 1):
            ep.buffer.create_nvl_dist_tensor([2**30], torch.uint8, rank, 2)


@on_each_device
def test_moonep_13_a_failed_allocation_is_an_error_and_loses_nothing(backend):
    run_ranks(2, backend, ask_for_too_much)


def stack_two_layers(rank, backend):
    dtype = torch.bfloat16 if backend.device == "cuda" else torch.float32

    def make_layers(**options):
        torch.manual_seed(0)
        return [ep.MoE(128, 64, 4, 1, 16, router=False, dtype=dtype, **backend.options, **options) for _ in range(2)]

    layers, wholes = make_layers(), make_layers(num_ep_ranks=1)
    x, gradient = torch.randn(2, 2, 32, 128).to(backend.device, dtype)
    ids, weights = [ids_of([expert] * 32, backend) for expert in (0, 3)], torch.ones(32, 1, device=backend.device)
    own = slice(16 * rank, 16 * rank + 16)
    inputs = x[:, own].clone().requires_grad_()
    outputs = [layer(inputs[i], ids[i][own], weights[own]) for i, layer in enumerate(layers)]
    assert len({id(engine) for layer in layers for engine in layer._engines.values()}) == 1
    for i in (1, 0):
        outputs[i].backward(gradient[i, own])
        expected = dense_experts(x[i], ids[i], weights, wholes[i].gate_up, wholes[i].down, gradient[i])
        limit = 1e-2 if dtype == torch.bfloat16 else 1e-5
        assert relative_error(inputs.grad[i], expected.x_gradient[own]) < limit
        assert relative_error(layers[i].gate_up.grad, expected.gate_up_gradient[2 * rank : 2 * rank + 2]) < limit


@on_each_device
def test_moonep_21_a_later_layer_does_not_spoil_the_slots_of_an_earlier_one(backend):
    run_ranks(2, backend, stack_two_layers)


def dispatch_twice(rank, backend):
    buffer = ep.Buffer(4, 128, 1, 4, 2, token_padding=1, device=backend.device)
    first, second = (
        buffer.dispatch(
            tokens(4, backend),
            torch.full((4, 1), value, device=backend.device),
            ids_of([0, 1, 2, 3], backend),
            zero_copy=True,
        )[1]
        for value in (0.25, 0.75)
    )
    return first.tolist(), second.tolist()


@on_each_device
def test_moonep_31_route_weights_do_not_alias_the_buffer_unasked(backend):
    assert run_ranks(2, backend, dispatch_twice) == [([0.25] * 4, [0.75] * 4)] * 2


def prefetch_fused_weights(rank, backend):
    buffer = ep.Buffer(4, 128, 1, 4, 2, **backend.options)
    plan = buffer.dispatch(tokens(4, backend), None, ids_of([1] * 4, backend))[3]
    shapes = {"gate_weight": (256, 128), "down_weight": (128, 128), "gate_scale": (256, 4), "down_scale": (129,)}
    torch.manual_seed(0)
    whole = {
        name: torch.randint(256, (4, *shape), dtype=torch.uint8).to(backend.device) for name, shape in shapes.items()
    }
    pools = {name: make_pool((2, *shape), torch.uint8, rank, 2, backend.device) for name, shape in shapes.items()}
    buffer.prefetch_weight(
        plan,
        **{f"local_{name}": x[2 * rank : 2 * rank + 2] for name, x in whole.items()},
        **{f"{name.removesuffix('_weight')}_prefetch_buffer": pool for name, pool in pools.items()},
    )
    return [torch.equal(pools[name][rank, 0], whole[name][1]) for name in shapes]


@on_every_transport
def test_moonep_32_two_quantised_projections_with_scales_can_be_prefetched(backend):
    assert run_ranks(2, backend, prefetch_fused_weights) == [[False] * 4, [True] * 4]


def send_one_token(rank, backend):
    buffer = ep.Buffer(8192, 128, 2, 4, 2, device=backend.device)
    window = buffer.hidden_nvsh_buffer_view.fill_(math.nan)
    x = tokens(1, backend)
    rows, _, _, plan = buffer.dispatch(x, None, ids_of([0, 3], backend, 2), zero_copy=True)
    assert torch.equal(buffer.combine(plan, rows, zero_copy=True)[0], 2 * x)
    return int((~window.isnan()).any(1).sum())


@on_each_device
def test_vllm_52101_work_follows_the_tokens_and_not_the_capacity(backend):
    assert run_ranks(2, backend, send_one_token) == [128, 128]  # one padded segment; `tercet bench ep` has the times


def spread_over_all_experts(rank, backend):
    buffer = ep.Buffer(8, 128, 1, 8, 2, device=backend.device)
    for ids in ([list(range(8)), [0] * 8], [[0, 1, 2, 3] * 2] * 2):
        x = tokens(8, backend)
        rows, _, ends, plan = buffer.dispatch(x, None, ids_of(ids[rank], backend))
        assert ends[-1] <= len(rows)
        assert torch.equal(buffer.combine(plan, rows)[0], x)


@on_each_device
def test_sglang_39039_padding_ids_on_every_expert_fit_the_buffer(backend):
    run_ranks(2, backend, spread_over_all_experts)


def send_odd_counts(rank, backend, pairs_of_counts):
    for counts in pairs_of_counts:
        buffer = ep.Buffer(max(counts), 128, 1, 2, 2, **backend.options)
        x = tokens(counts[rank], backend)
        rows, _, _, plan = buffer.dispatch(x, None, ids_of([0] * len(x), backend))
        assert torch.equal(buffer.combine(plan, rows)[0], x)


@on_every_transport
def test_sglang_25397_an_idle_rank_takes_part(backend):
    run_ranks(2, backend, send_odd_counts, [(3, 0)])


@on_every_transport
def test_deepep_561_two_ranks_take_odd_token_counts(backend):
    run_ranks(2, backend, send_odd_counts, [(1, 1), (3, 3), (4095, 4095)])


def reach_past_32_bits(rank, backend):
    # The CPU's window is as large, but most ids are -1, so most of it is never touched.
    count = 8192 if backend.device == "cuda" else 64
    buffer = ep.Buffer(8192, 7168, 16, 64, 4, device=backend.device)
    x = tokens(count, backend, 7168)
    ids = torch.rand(count, 64, device=backend.device).topk(16).indices.int()
    rows, _, ends, plan = buffer.dispatch(x, None, ids, zero_copy=True)
    assert 3 * rows.nbytes > 2**32
    if rank == 3:
        positions = torch.where(plan.dst < 0, ~plan.dst, plan.dst)
        pair = positions.argmax()
        assert ends[-1] - positions[pair] % plan.NvS < 8192
        assert torch.equal(rows[positions[pair] % plan.NvS], x[pair // 16])
    assert torch.equal(buffer.combine(plan, rows, zero_copy=True)[0], 16 * x)


@on_each_device
def test_deepep_489_offsets_do_not_wrap_at_32_bits(backend):
    run_ranks(4, backend, reach_past_32_bits)


def go_round_and_round(rank, backend):
    count, width = (1024, 7168) if backend.device == "cuda" else (16, 1024)
    buffer = ep.Buffer(count, width, 2, 4, 2, token_padding=8, device=backend.device)
    ids = ids_of([0, 1] * count, backend, 2)
    wrong = torch.zeros((), dtype=torch.bool, device=backend.device)
    for _ in range(1000):
        x = torch.randint(2, (count, width), device=backend.device, dtype=torch.bfloat16)
        rows, _, _, plan = buffer.dispatch(x, None, ids, zero_copy=True)
        wrong |= (buffer.combine(plan, rows, zero_copy=True)[0] != 2 * x).any()
    buffer.check()
    return bool(wrong)


@on_each_device
def test_deepep_621_a_thousand_rounds_are_each_exact(backend):
    assert run_ranks(2, backend, go_round_and_round) == [False, False]


def combine_beside_a_busy_stream(rank, backend):
    fill_new_tensors_with_nan()
    buffer = ep.Buffer(512, 128, 1, 2, 2, device=backend.device)
    x = tokens(512, backend)
    for _ in range(5):
        rows, _, _, plan = buffer.dispatch(x, None, ids_of([0] * 512, backend))
        torch.cuda._sleep(50_000_000)
        sums, _, event = buffer.combine(plan, rows, async_finish=True)
        event.wait()
        assert torch.equal(sums, x)


@on(PEER)
def test_deepep_589_the_fill_of_a_new_output_does_not_race_the_side_stream(backend):
    run_ranks(2, backend, combine_beside_a_busy_stream)


def test_eplb_22_no_rank_copies_an_expert_twice_or_its_own():
    assert ep.plan([[8, 0, 0, 0], [8, 0, 0, 0]]).experts_to_copy.tolist() == [[-1, -1], [0, -1]]
