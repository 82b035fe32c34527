"""MoonEP's interface with B, in which one tensor holds all experts and then the slots."""

import math

import pytest
import torch
import torch.distributed as dist
from ep_cases import CASES, make_pool
from ep_ranks import GLOO, NCCL, NODES, PEER, SHARED, fill_new_tensors_with_nan, on, run_ranks

from tercet import ep
from tercet.ep.buffer import create_nvl_dist_tensor, get_vmm_granularity


def check_layout(case, rank, slots, plan, ends):
    homed = math.ceil(case.experts / plan.R)
    for holder, load in enumerate(plan.load.tolist()):
        foreign = sorted(((n, e) for e, n in enumerate(load) if n and e // homed != holder), reverse=True)
        assert plan.experts_to_copy[holder].tolist() == ([e for _, e in foreign] + [-1] * slots)[:slots]
    load, copied = plan.load[rank].tolist(), plan.experts_to_copy[rank].tolist()
    sizes = [0 if e in copied else n for e, n in enumerate(load)] + [load[e] if e >= 0 else 0 for e in copied]
    padded = torch.tensor([math.ceil(n / case.padding) * case.padding for n in sizes])
    assert ends.tolist() == padded.cumsum(0).tolist()
    gaps = padded - torch.tensor(sizes)
    assert torch.equal(plan.zero_fill_ranges, torch.stack([ends - gaps, gaps], 1))


def train_linear_experts(rank, backend, case, slots):
    """An expert scales each column by a small whole number, so every result is exact."""
    ranks, homed = len(case.tokens), math.ceil(case.experts / len(case.tokens))
    buffer = case.buffer(backend, B=slots, dtype=torch.float32)
    slots = slots or homed
    with torch.device("cpu"):
        inputs = [case.inputs(source, torch.float32) for source in range(ranks)]
    inputs = [
        [t.to(backend.device) for t in ((4 * x).round(), ids, (4 * weights).ceil())] for x, ids, weights in inputs
    ]
    x, ids, weights = inputs[rank]
    full = torch.full((case.experts + slots, case.width), math.nan)
    full[: case.experts] = torch.arange(case.experts)[:, None] + torch.arange(case.width) % 3

    buffer.hidden_nvsh_buffer_view.fill_(math.nan)
    rows, row_weights, ends, plan, event = buffer.dispatch(x, weights, ids, async_finish=True)
    event.wait()
    assert len(rows) == buffer._ctx["NvS"]
    check_layout(case, rank, slots, plan, ends)
    buffer.prefetch_weight(plan, full_gate_weight=full)
    assert full[case.experts :].isnan().all(1).tolist() == (plan.experts_to_copy[rank] < 0).tolist()
    segments = torch.bucketize(torch.arange(ends[-1]), ends, right=True)
    weighted = rows[: ends[-1]] * row_weights[: ends[-1], None]
    assert torch.equal(buffer.dispatch(x, plan=plan.clone())[0][: ends[-1]], rows[: ends[-1]])
    rows[: ends[-1]] = weighted * full[segments]
    output, returned, _ = buffer.combine(plan, rows, row_weights)
    assert torch.equal(returned, weights * (ids >= 0))
    assert torch.equal(output, x * (full[ids.clamp_min(0)] * returned[..., None]).sum(1))

    gradient = torch.zeros_like(full).index_add_(0, segments, weighted)
    pool = make_pool((slots, case.width), torch.float32, rank, ranks, backend.device)
    pool[rank] = gradient[case.experts :]
    if slots < homed:
        with pytest.raises(ValueError, match=f"B must be {homed} or more"):
            buffer.reduce_grad(plan, False, gradient, None, None, pool)
        return
    buffer.reduce_grad(plan, False, gradient, None, None, pool)
    assert not pool[rank].any()
    x, ids, weights = map(torch.cat, zip(*inputs, strict=True))
    for expert in range(case.experts)[rank * homed : (rank + 1) * homed]:
        assert torch.equal(gradient[expert], (x * (weights * (ids == expert)).sum(1, keepdim=True)).sum(0))


def run_table(rank, backend):
    fill_new_tensors_with_nan()
    torch.set_default_device(backend.device)
    for index, case in enumerate(CASES):
        for slots in (None, (1, 40, 4096)[index % 3]):
            train_linear_experts(rank, backend, case.for_ranks(dist.get_world_size()), slots)


@on(SHARED, GLOO, NODES, PEER, NCCL)
def test_rows_slots_and_gradients_are_where_moonep_has_them(backend):
    run_ranks(4 if backend == SHARED else 3, backend, run_table)


def prefetch_from_a_mapped_tensor(rank, backend):
    buffer = ep.Buffer(8, 8, 1, 8, 4, B=4, device="cpu")
    full = create_nvl_dist_tensor([3, get_vmm_granularity(device="cpu")], torch.uint8, rank, 4, device="cpu")
    full.chunk(4)[rank].fill_(5)
    plan = buffer.dispatch(torch.ones(8, 8).bfloat16(), None, torch.zeros(8, 1).int())[3]
    with pytest.raises(ValueError, match=r"full_up_weight .* could not map every rank's experts"):
        buffer.prefetch_weight(plan, full_up_weight=full)
    with pytest.raises(ValueError, match=r"full_up_grad .* could not map every rank's experts"):
        buffer.reduce_grad(plan, full_up_grad=full.view(torch.float32))


def test_experts_that_another_node_holds_are_not_taken_for_zeros():
    run_ranks(4, NODES, prefetch_from_a_mapped_tensor)


def tell_the_interfaces_apart(rank, backend):
    world, sizes = dist.group.WORLD, (2, 8, 1, 6, 1, None, 1)

    def segments(*arguments, **keywords):
        buffer = ep.Buffer(*sizes, *arguments, device="cpu", **keywords)
        assert isinstance(buffer, ep.Buffer)
        return len(buffer.dispatch(torch.ones(2, 8).bfloat16(), None, torch.ones(2, 1).int())[2])

    assert [segments(2), segments(2, world, 0), segments(B=2, group=world)] == [8] * 3
    assert [segments(), segments(None), segments(None, -1), segments(world)] == [12] * 4
    for older in (ep.Buffer(*sizes, None, world), ep.Buffer(*sizes, None, group=None), ep.Buffer(*sizes, B=None)):
        assert older._ctx == {"NvS": 2}


def test_passing_b_selects_it_in_each_way_that_it_can_be_passed():
    run_ranks(1, SHARED, tell_the_interfaces_apart)


def test_bad_arguments_are_named():
    older, newer = (ep.Buffer(2, 8, 1, 6, 1, device="cpu", **keywords) for keywords in ({"B": 2}, {}))
    plan, other_plan = (
        b.dispatch(torch.ones(2, 8).bfloat16(), None, torch.ones(2, 1).int())[3] for b in (older, newer)
    )
    with pytest.raises(ValueError, match="B must be from 1"):
        ep.Buffer(2, 8, 1, 6, 1, B=0, device="cpu")
    with pytest.raises(ValueError, match=r"full_up_weight must be \[8, 3\], not \[6, 3\]"):
        older.prefetch_weight(plan, full_up_weight=torch.ones(6, 3))
    with pytest.raises(TypeError, match=r"full_up_weight .* B=None"):
        newer.prefetch_weight(other_plan, full_up_weight=torch.ones(8, 3))
    with pytest.raises(ValueError, match="a Buffer with other sizes"):
        older.prefetch_weight(other_plan, full_up_weight=torch.ones(8, 3))
