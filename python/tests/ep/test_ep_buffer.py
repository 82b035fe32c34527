import hashlib
import inspect
import math

import pytest
import torch
import torch.distributed as dist
from ep_cases import CASES, Case, experts_of_segments, make_pool
from ep_ranks import GLOO, GPU_NODES, GPU_OVER_GLOO, NCCL, NODES, PEER, SHARED, on, on_each_device, run_ranks

from tercet import ep
from tercet.ep import _sharing

NOWHERE = -(2**31)
LABELS_PER_RANK = 100_000


def labels(rank, ids):
    """A route weight that says which pair it belongs to."""
    return (rank * LABELS_PER_RANK + 1 + torch.arange(ids.numel())).view(ids.shape).float()


def check_received(case, rank, inputs, rows, weights, ends, plan, ranks_per_node):
    all_counts = torch.stack([torch.bincount(ids[ids >= 0], minlength=case.experts) for _, ids, _ in inputs])
    load = ep.plan(all_counts, case.tolerance, ranks_per_node=ranks_per_node).load
    assert torch.equal(plan.load.cpu().long(), load)
    assert ends[-1] <= plan.NvS == len(rows)
    begin = 0
    for segment, (expert, end) in enumerate(zip(experts_of_segments(plan, rank), ends.tolist(), strict=True)):
        count = int(load[rank, expert]) if 0 <= expert < case.experts else 0
        assert end - begin == math.ceil(count / case.padding) * case.padding
        assert plan.zero_fill_ranges[segment].tolist() == [begin + count, end - begin - count]
        assert not rows[begin + count : end].view(torch.uint8).any()
        assert not weights[begin + count : end].any()
        seen = (weights[begin : begin + count].long() - 1).tolist()
        assert seen == sorted(set(seen))
        for row, label in enumerate(seen, begin):
            x, ids, _ = inputs[label // LABELS_PER_RANK]
            assert ids.view(-1)[label % LABELS_PER_RANK] == expert
            assert torch.equal(rows[row], x[label % LABELS_PER_RANK // case.top_k])
        if count:
            assert sum(label // LABELS_PER_RANK == rank for label in seen) == min(count, all_counts[rank, expert])
        begin = end
    copied = plan.experts_to_copy.cpu()
    lent = (copied >= 0) & (copied // copied.shape[1] == rank)
    assert plan.remote_stats.tolist() == [(copied[rank] >= 0).sum(), lent.sum()]


def add_by_group(terms, groups):
    """Adds each token's terms in float32 in the order of k, and rounds. A group's sum takes its first term's place."""
    sums = torch.zeros_like(terms)
    for k in range(terms.shape[1]):
        is_first = (groups[:, :k] != groups[:, k, None]).all(1)
        partial = torch.zeros(len(terms), terms.shape[2])
        for other in range(k, terms.shape[1]):
            partial += terms[:, other].float() * (is_first & (groups[:, other] == groups[:, k]))[:, None]
        sums[:, k] = partial
    return sums


def expected_sums(terms, plan, ranks_per_node):
    """Each rank's terms are added, then each node's if there are several, and then all."""
    dst = plan.dst.cpu().view(terms.shape[:2])
    ranks = torch.where(dst < 0, ~dst, dst) // plan.NvS
    for k in range(plan.K):
        assert torch.equal(dst[:, k] >= 0, (dst[:, k] != NOWHERE) & (ranks[:, :k] != ranks[:, k, None]).all(1))
    terms = add_by_group(terms * (dst != NOWHERE)[..., None], ranks)
    if ranks_per_node:
        terms = add_by_group(terms, ranks // ranks_per_node)
    return add_by_group(terms, torch.zeros_like(ranks))[:, 0]


def round_trip(rank, backend, case, zero_copy, asynchronous, dtype):
    """Returns a digest of all results."""
    device = backend.device
    buffer = case.buffer(backend, dtype=dtype, num_sms=3 if asynchronous else None)
    assert buffer.transport == backend.transport or len(case.tokens) == 1
    inputs = [case.inputs(source, dtype) for source in range(len(case.tokens))]
    x, ids, _ = inputs[rank]
    modes = {"async_finish": asynchronous, "zero_copy": zero_copy, "router_weights_zero_copy": zero_copy}
    buffer.hidden_nvsh_buffer_view.fill_(math.nan)
    buffer.router_weight_buffer_view.fill_(math.nan)

    counts = torch.bincount(ids[ids >= 0], minlength=case.experts).int()
    rows, weights, ends, plan, *event = buffer.dispatch(
        *(t.to(device) for t in (x, labels(rank, ids), ids, counts)), **modes
    )
    assert len(event) == asynchronous
    if asynchronous:
        event[0].wait()
    assert (rows.data_ptr() == buffer.hidden_nvsh_buffer_view.data_ptr()) == zero_copy
    used = int(ends[-1])
    received = rows[:used].cpu().clone()
    check_received(case, rank, inputs, rows.cpu(), weights.cpu(), ends.cpu(), plan, backend.ranks_per_node)

    rows[:used] *= (weights[:used, None] % 7 - 3).to(dtype)
    sums, returned, event = buffer.combine(plan, rows, weights, **modes)
    assert (event is not None) == asynchronous
    if asynchronous:
        event.wait()
    terms = x[:, None] * (labels(rank, ids)[..., None] % 7 - 3).to(dtype)
    assert torch.equal(sums.cpu(), expected_sums(terms, plan, backend.ranks_per_node))
    assert torch.equal(returned.cpu(), labels(rank, ids) * (ids >= 0))

    again, nothing, no_ends, _ = buffer.dispatch(-x.to(device), plan=plan.clone(), zero_copy=zero_copy)
    assert nothing is no_ends is None
    assert torch.equal(again[:used].cpu(), -received)
    buffer.check()
    buffer.destroy()
    return hashlib.sha256(
        b"".join(t.cpu().view(torch.uint8).numpy().tobytes() for t in (received, sums, plan.dst))
    ).hexdigest()


def run_table(rank, backend):
    digests = {}
    for index, case in enumerate(CASES):
        mode = index + dist.get_world_size()
        dtype = torch.float32 if index % 3 == 2 else torch.bfloat16
        digests[case.name] = round_trip(
            rank, backend, case.for_ranks(dist.get_world_size()), mode % 2, mode // 2 % 2, dtype
        )
    return digests


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@on_each_device
def test_every_case_lands_in_its_rows_and_comes_back(backend, ranks):
    run_ranks(ranks, backend, run_table)


@pytest.mark.parametrize("ranks", [3, 4])
@on(NODES, GPU_NODES)
def test_they_do_so_across_nodes(backend, ranks):
    run_ranks(ranks, backend, run_table)


@on(SHARED, GLOO, PEER, NCCL, GPU_OVER_GLOO)
def test_every_run_and_transport_gives_the_same_bits(backend):
    assert run_ranks(3, backend, run_table) == run_ranks(3, SHARED, run_table)


def move_weights(rank, backend, case, asynchronous):
    ranks, device = len(case.tokens), backend.device
    homed = math.ceil(case.experts / ranks)
    buffer = case.buffer(backend)
    x, ids, _ = case.inputs(rank)
    plan = buffer.dispatch(x.to(device), None, ids.to(device))[3]
    table = plan.experts_to_copy.tolist()
    assert any(expert >= 0 for slots in table for expert in slots)
    own = range(case.experts)[rank * homed : (rank + 1) * homed]
    shapes = {"gate": (16, 24), "up": (3, 5), "down": (24, 16)}

    def numbered(numbers, shape, dtype):
        values = torch.tensor(numbers).view(-1, 1, 1) + torch.arange(math.prod(shape)).view(shape) % 8 / 8
        return values.to(device, dtype)

    arguments = {}
    for name, shape in shapes.items():
        arguments[f"local_{name}_weight"] = numbered(own, shape, torch.bfloat16)
        arguments[f"{name}_prefetch_buffer"] = pool = make_pool((homed, *shape), torch.bfloat16, rank, ranks, device)
        pool[rank] = -1
        arguments[f"local_{name}_grad"] = numbered(own, shape, torch.float32)
        arguments[f"{name}_reduce_buffer"] = pool = make_pool((homed, *shape), torch.float32, rank, ranks, device)
        pool[rank] = numbered([100 * rank + slot for slot in range(homed)], shape, torch.float32)
    for call, words in ((buffer.prefetch_weight, ("weight", "prefetch")), (buffer.reduce_grad, ("grad", "reduce"))):
        event = call(plan, asynchronous, **{k: v for k, v in arguments.items() if any(word in k for word in words)})
        assert (event is not None) == asynchronous
    if asynchronous:
        event.synchronize()

    for name, shape in shapes.items():
        for slot, expert in enumerate(table[rank]):
            weights, gradient = (arguments[f"{name}_{kind}_buffer"][rank, slot] for kind in ("prefetch", "reduce"))
            if expert >= 0:
                assert torch.equal(weights, numbered([expert], shape, torch.bfloat16)[0])
                assert not gradient.any()
            else:
                assert (weights == -1).all()
                assert torch.equal(gradient, numbered([100 * rank + slot], shape, torch.float32)[0])
        for expert, gradient in zip(own, arguments[f"local_{name}_grad"], strict=True):
            copies = [100 * holder + slots.index(expert) for holder, slots in enumerate(table) if expert in slots]
            assert torch.equal(gradient, numbered([expert, *copies], shape, torch.float32).sum(0))
    buffer.check()


def move_weights_of_several_cases(rank, backend):
    for index, case in enumerate((CASES[0], CASES[1], CASES[7], CASES[8])):
        move_weights(rank, backend, case, asynchronous=index % 2 == 1)


@on(SHARED, GLOO, NODES, PEER, NCCL, GPU_NODES)
def test_weights_reach_their_slots_and_gradients_come_home(backend):
    run_ranks(4, backend, move_weights_of_several_cases)


def use_private_pools(rank, backend):
    buffer = ep.Buffer(4, 128, 1, 2, 2, device=backend.device)
    x, ids = torch.ones(4, 128, dtype=torch.bfloat16, device=backend.device), torch.zeros(4, 1, dtype=torch.int32)
    plan = buffer.dispatch(x, None, ids.to(backend.device))[3]
    pool = x.new_zeros(2, 1, 4, 4)
    with pytest.warns(UserWarning, match="not from create_nvl_dist_tensor"):
        buffer.prefetch_weight(plan, local_gate_weight=x.new_full((1, 4, 4), 7 + rank), gate_prefetch_buffer=pool)
    return pool[rank].unique().tolist()


@on_each_device
def test_a_pool_that_peers_have_not_mapped_is_still_filled(backend):
    assert run_ranks(2, backend, use_private_pools) == [[0], [7]]


def see_each_others_chunks(rank, backend, local_first):
    rows = ep.buffer.pad_dim0_for_alignment([3, 96], torch.float32)
    assert rows * 96 * 4 % ep.buffer.get_vmm_granularity() == 0
    assert ep.buffer.pad_dim0_for_alignment([rows, 96], torch.float32) == rows
    with pytest.raises(
        ValueError,
        match=f"padded from 3 to {ep.buffer.pad_dim0_for_alignment([3, 96], torch.float32, device=backend.device)}",
    ):
        ep.buffer.create_nvl_dist_tensor([3, 96], torch.float32, rank, 3, device=backend.device)
    shared = ep.buffer.create_nvl_dist_tensor(
        [rows, 96], torch.float32, rank, 3, None, local_first, device=backend.device
    )
    assert shared.shape == (3 * rows, 96)
    assert not shared.any()
    dist.barrier()
    owner = (rank + 1) % 3
    chunks = shared.chunk(3)
    chunks[ep.buffer.local_first_chunk_index(owner, rank, 3) if local_first else owner].fill_(10 + owner)
    shared.cpu()
    dist.barrier()
    return [chunk.unique().item() for chunk in chunks]


@on_each_device
def test_a_distributed_tensor_is_one_memory(backend):
    assert run_ranks(3, backend, see_each_others_chunks, False) == [[10, 11, 12]] * 3
    assert run_ranks(3, backend, see_each_others_chunks, True) == [[10, 11, 12], [11, 12, 10], [12, 10, 11]]


def pretend_to_be_far_apart(rank, backend):
    _sharing._host = lambda: f"machine {rank}"
    with pytest.raises(ep.CommunicationError, match="rank 1 is not on rank 0's machine"):
        CASES[0].for_ranks(2).buffer(backend, transport="memory")
    with pytest.warns(UserWarning, match="rank 1 is not on rank 0's machine") as caught:
        move_weights(rank, backend, CASES[1].for_ranks(2), asynchronous=False)
    assert "uses torch.distributed" in str(caught[0].message)


@on_each_device
def test_ranks_that_cannot_share_memory_say_so_and_use_torch_distributed(backend):
    run_ranks(2, backend, pretend_to_be_far_apart)


def work_in_pairs(rank, backend):
    group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    buffer = ep.Buffer(3, 8, 1, 2, 2, group=group, token_padding=1, **backend.options)
    x = torch.full((3, 8), rank, dtype=torch.bfloat16, device=backend.device)
    rows = buffer.dispatch(x, None, torch.full((3, 1), 1 - rank // 2, dtype=torch.int32, device=backend.device))[0]
    return rows.unique().tolist()


@on(SHARED, GLOO, PEER)
def test_subgroups_keep_to_themselves(backend):
    assert run_ranks(4, backend, work_in_pairs) == [[2], [3], [0], [1]]


def name_no_device(rank, backend):
    buffer = ep.Buffer(2, 128, 1, 2, 2)
    x = torch.ones(2, 128, dtype=torch.bfloat16, device=backend.device)
    rows, _, _, plan = buffer.dispatch(x, None, torch.zeros(2, 1, dtype=torch.int32, device=backend.device))
    assert torch.equal(buffer.combine(plan, rows)[0], x)
    return buffer.transport


@on_each_device
def test_the_first_tokens_choose_the_device(backend):
    assert run_ranks(2, backend, name_no_device) == [backend.transport] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inputs_may_be_strided_or_lie_in_the_buffer(device):
    case = Case("alone", (16,), padding=1)
    buffer = ep.Buffer(16, 128, 3, 12, 1, token_padding=1, device=device)
    x, ids, weights = (t.to(device) for t in case.inputs(0))
    expected = buffer.dispatch(x, weights, ids)
    in_buffer = buffer.hidden_nvsh_buffer_view[:16].copy_(x)
    for tokens in (in_buffer, x.T.contiguous().T, torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)):
        got = buffer.dispatch(tokens, weights.T.contiguous().T, ids.T.contiguous().T, zero_copy=True)
        assert all(map(torch.equal, got[:3], expected[:3]))


def test_the_signatures_are_moonep_s():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "self")

    assert positional(ep.Buffer) == (
        "S H K E num_ep_ranks num_sms token_padding group comm_stream_priority enable_pdl explicitly_destroy"
    )
    assert (
        positional(ep.Buffer.dispatch)
        == "hidden_sh route_weights_sk topk_experts_sk tokens_per_expert plan async_finish"
    )
    assert positional(ep.Buffer.combine) == "plan hidden_nvsh route_weights_nvs async_finish inter_rank_sync"
    assert "local_gate_weight" in inspect.signature(ep.Buffer.prefetch_weight).parameters  # torchtitan's test


def test_the_receive_buffer_has_moonep_s_size():
    rows = ep.Buffer(1000, 8, 8, 48, 1, device="cpu").hidden_nvsh_buffer_view
    assert len(rows) == math.ceil((1000 * 8 + 2 * 48 * 127) / 128) * 128


def test_destroying_is_harmless_twice_and_leaves_views_whole():
    buffer = ep.Buffer(2, 8, 1, 2, 1, device="cpu")
    view = buffer.hidden_nvsh_buffer_view.fill_(3)
    buffer.destroy()
    buffer.destroy()
    assert buffer.destroyed
    assert (view == 3).all()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.dispatch(view[:2])
    with pytest.warns(ResourceWarning, match="not destroyed"):
        ep.Buffer(2, 8, 1, 2, 1, explicitly_destroy=True, device="cpu")
