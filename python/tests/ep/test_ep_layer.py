import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from ep_cases import CASES, LIMITS, Case, make_pool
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
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tercet import ep
from tercet.ep._reference import dense_experts, relative_error

on_each_device_alone = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def usual_type(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


def compare_with_dense(rank, backend, case, dtype, inner, activation):
    options = {"activation": activation, "dtype": dtype, **backend.options}
    layer, whole = case.layer(inner, **options), case.layer(inner, num_ep_ranks=1, **options)
    inputs = [case.inputs(source, dtype) for source in range(len(case.tokens))]
    x, ids, weights = (torch.cat(parts).to(backend.device) for parts in zip(*inputs, strict=True))
    x *= 4  # into the caps of SiTU-GLU
    gradient = torch.randn(x.shape).to(x)
    expected = dense_experts(x, ids, weights, whole.gate_up, whole.down, gradient, activation)

    tokens = slice(sum(case.tokens[:rank]), sum(case.tokens[: rank + 1]))
    experts = slice(layer.own_experts.start, layer.own_experts.stop)
    leaves = (x[tokens].requires_grad_(), weights[tokens].requires_grad_(), layer.gate_up, layer.down)
    runs = []
    for _ in range(2):
        output = layer(leaves[0], ids[tokens], leaves[1])
        runs.append([output, *torch.autograd.grad(output, leaves, gradient[tokens])])
    assert all(map(torch.equal, *runs))
    with torch.no_grad():
        assert torch.equal(layer(leaves[0], ids[tokens].long(), leaves[1]), output)
    layer.check()
    for name, got, whole_result in zip(expected._fields, runs[0], expected, strict=True):
        part = whole_result[experts if name.startswith(("gate", "down")) else tokens]
        # A few route weights' gradients may nearly cancel, so each rank's error counts against the norm of all.
        error = (got.detach().double() - part).norm()
        assert error <= LIMITS[dtype] * whole_result.norm(), f"{case.name}: {name}"
        if name.startswith(("gate", "down")):
            assert all(relative_error(*pair) <= 2 * LIMITS[dtype] for pair in zip(got, part, strict=True)), case.name


def compare_all_cases(rank, backend, dtype):
    if (backend.device, dtype) == ("cuda", torch.float32):
        warnings.filterwarnings("ignore", message=".*one expert at a time.*")
    fill_new_tensors_with_nan()
    for index, case in enumerate(CASES):
        activation = ("swiglu", "situ_glu")[index % 2]
        compare_with_dense(rank, backend, case.for_ranks(dist.get_world_size()), dtype, 184 - 16 * index, activation)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@on_each_device
def test_the_output_and_every_gradient_match_a_dense_layer(backend, ranks):
    run_ranks(ranks, backend, compare_all_cases, usual_type(backend.device))


@on(GLOO, NODES, NCCL, GPU_NODES)
def test_they_match_over_torch_distributed(backend):
    run_ranks(3, backend, compare_all_cases, usual_type(backend.device))


@on_each_device
def test_they_match_in_the_other_type(backend):
    run_ranks(2, backend, compare_all_cases, torch.float32 if backend.device == "cuda" else torch.bfloat16)


@on(PEER)
def test_they_match_over_many_tiles(backend):
    case = Case("tall and wide", (6000, 5000), experts=6, top_k=2, width=1288)
    run_ranks(2, backend, compare_with_dense, case, torch.bfloat16, 1160, "swiglu")


def train_the_router(rank, backend):
    case = Case("routed", (24, 24))
    layer, whole = (case.layer(32, router=True, num_ep_ranks=n) for n in (None, 1))
    x = torch.randn(2, 4, 6, case.width)
    layer(x[rank]).square().sum().backward()
    dist.all_reduce(layer.router.weight.grad)

    flat, router = x.view(-1, case.width), whole.router.weight.detach().double().requires_grad_()
    scores, ids = (flat.double() @ router.T).sigmoid().topk(case.top_k)
    weights = scores / scores.sum(1, keepdim=True)
    output = dense_experts(flat, ids, weights, whole.gate_up, whole.down, flat).output
    weights.backward(dense_experts(flat, ids, weights, whole.gate_up, whole.down, 2 * output).weights_gradient)
    return relative_error(layer.router.weight.grad, router.grad)


def test_the_router_s_gradient_matches():
    assert max(run_ranks(2, SHARED, train_the_router)) < 1e-5


def replay_a_step(rank, backend):
    case = Case("graph", (200, 150), experts=8, top_k=2)
    layers = torch.nn.Sequential(*(case.layer(64, router=True, dtype=torch.bfloat16, device="cuda") for _ in range(2)))
    x = case.inputs(rank)[0].cuda().requires_grad_()

    def step():
        output = layers(x)
        return output.detach(), *torch.autograd.grad(output.square().sum(), [x, *layers.parameters()])

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        captured = step()
    for shift in (0.0, 1.0, -2.0):  # each changes the routing
        x.detach().normal_(shift)
        expected = step()
        if rank == 0 or shift:
            graph.replay()
            assert all(map(torch.equal, captured, expected))
        else:
            step()  # one rank's graph can meet another's calls
    layers[0].check()


@on(PEER)
def test_a_whole_step_replays_in_a_cuda_graph(backend):
    run_ranks(2, backend, replay_a_step)


def replay_asynchronous_calls(rank, backend):
    buffer = ep.Buffer(8, 128, 1, 2, 2, **backend.options)
    x, ids = torch.ones(8, 128, dtype=torch.bfloat16).cuda(), torch.zeros(8, 1, dtype=torch.int32).cuda()
    weight, slots = x.new_full((1, 8), 5 + rank), make_pool((1, 8), torch.bfloat16, rank, 2, "cuda")
    own, pool = torch.zeros(1, 8).cuda(), make_pool((1, 8), torch.float32, rank, 2, "cuda")
    buffer.dispatch(x, None, ids, async_finish=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, _, _, plan, _ = buffer.dispatch(x, None, ids, async_finish=True)
        buffer.prefetch_weight(plan, local_gate_weight=weight, gate_prefetch_buffer=slots)
        pool[rank].fill_(1)
        buffer.reduce_grad(plan, True, local_gate_grad=own, gate_reduce_buffer=pool)
        sums, _, event = buffer.combine(plan, rows, async_finish=True)
        event.wait()
    for expert in (0, 1, 1):
        ids.fill_(expert)
        x.normal_()
        graph.replay()
        assert torch.equal(sums, x)
    buffer.check()
    return slots[rank].unique().item(), own.unique().item()


@on(PEER)
def test_the_buffer_s_calls_replay_in_a_cuda_graph(backend):
    assert run_ranks(2, backend, replay_asynchronous_calls) == [(6, 1), (5, 2)]


def use_pytorch_s_features(rank, backend):
    case = Case("features", (20, 12), experts=4, top_k=2)
    layer = case.layer(32, router=True, device=backend.device)
    x = case.inputs(rank, torch.float32)[0].to(backend.device).requires_grad_()
    with torch.autocast(backend.device, torch.bfloat16):
        with torch.inference_mode():
            first = layer(x)
        outputs = [layer(x), checkpoint(layer, x, use_reentrant=False), copy.deepcopy(layer)(x)]
        gradients = [torch.autograd.grad(output.sum(), [x, layer.down]) for output in outputs[:2]]
        layer.gate_up.requires_grad_(False)
        layer.down.requires_grad_(False)
        assert torch.equal(torch.autograd.grad(layer(x).sum(), x)[0], gradients[0][0])
    assert first.dtype == torch.bfloat16
    assert all(torch.equal(output, first) for output in outputs)
    assert all(map(torch.equal, *gradients))
    assert gradients[0][1].dtype == torch.float32


@on_each_device
def test_autocast_inference_mode_checkpointing_copies_and_frozen_experts(backend):
    run_ranks(2, backend, use_pytorch_s_features)


def save_and_load(rank, backend, folder):
    from torch.distributed import checkpoint as distributed_checkpoint

    case = Case("stored", (4, 4, 4), experts=4)  # the last rank owns none
    layer, whole = (case.layer(8, router=True, num_ep_ranks=n) for n in (None, 1))
    own = slice(layer.own_experts.start, layer.own_experts.stop)
    distributed_checkpoint.save(layer.state_dict(), checkpoint_id=folder)
    torch.save(layer.state_dict(), folder / f"{rank}.pt")
    dist.barrier()

    for ranks in (None, 1):
        fresh = ep.MoE(case.width, 8, 4, 3, 4, num_ep_ranks=ranks)
        state = fresh.state_dict()
        distributed_checkpoint.load(state, checkpoint_id=folder)
        fresh.load_state_dict(state)
        assert torch.equal(fresh.down, whole.down if ranks else whole.down[own])
    for state in (whole.state_dict(), torch.load(folder / f"{rank}.pt", weights_only=False)):
        fresh = ep.MoE(case.width, 8, 4, 3, 4)
        fresh.load_state_dict(state)
        assert torch.equal(fresh.gate_up, whole.gate_up[own])
    with pytest.raises(ValueError, match=f"that rank {(rank + 1) % 3} saved"):
        fresh.load_state_dict(torch.load(folder / f"{(rank + 1) % 3}.pt", weights_only=False))

    model = torch.nn.Sequential(layer)
    ignored = [
        f"{path}.{name}" for path, m in model.named_modules() if isinstance(m, ep.MoE) for name in ("gate_up", "down")
    ]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    for wrapped in (DistributedDataParallel(model), DistributedDataParallel(fresh)):
        wrapped(torch.randn(4, case.width)).sum().backward()
    assert torch.equal(layer.down, whole.down[own])
    assert torch.equal(fresh.down, whole.down[own])


def test_checkpoints_and_ddp_keep_each_rank_s_experts(tmp_path):
    run_ranks(3, SHARED, save_and_load, tmp_path)


def overfill(rank, backend):
    layer = ep.MoE(16, 16, 4, 2, 8)
    with pytest.raises((ValueError, ep.CommunicationError), match="rank 1 has 9, and max_tokens is 8"):
        layer(torch.ones(8 + rank, 16))
    with pytest.raises(ValueError, match="rank 0 sent token 0 to expert id 2147483647"):
        layer(torch.ones(1, 16), torch.tensor([[2**32, 0]]), torch.ones(1, 2))
    assert layer(torch.ones(8, 16)).isfinite().all()


def test_a_layer_s_errors_reach_every_rank():
    run_ranks(2, SHARED, overfill)


@on_each_device_alone
def test_alone_it_needs_no_process_group_and_takes_any_number_of_tokens(device):
    layer = ep.MoE(32, 16, 8, 2, device=device, dtype=usual_type(device))
    x = torch.randn(700, 32).to(layer.down)
    with torch.no_grad():
        expected = dense_experts(x, *layer.route(x), layer.gate_up, layer.down, x).output
        for count in (700, 1, 0, 257):
            assert relative_error(layer(x[:count]), expected[:count]) <= 2 * LIMITS[x.dtype]
    file = io.BytesIO()
    torch.save(layer, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), layer(x))


def test_it_runs_inside_a_compiled_model():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), ep.MoE(16, 16, 4, 2), torch.nn.Tanh())
    x = torch.randn(5, 16)
    torch.testing.assert_close(torch.compile(model, backend="eager")(x), model(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ep.MoE(16, 16, 2, 3), "cannot choose 3 of 2"),
        (lambda: ep.MoE(16, 16, 4, 2, activation="relu"), "swiglu, situ_glu"),
        (lambda: ep.MoE(16, 16, 4, 2)(torch.ones(3, 8)), r"x must be \[3, 16\]"),
        (lambda: ep.MoE(16, 16, 4, 2)(torch.ones(3, 16).bfloat16()), "x must be torch.float32"),
        (lambda: ep.MoE(16, 16, 4, 2).double()(torch.ones(3, 16).double()), "bfloat16 or torch.float32"),
        (lambda: ep.MoE(16, 16, 4, 2, router=False)(torch.ones(3, 16)), "no router"),
        (lambda: ep.MoE(16, 16, 4, 2)(torch.ones(3, 16), torch.ones(3, 2).int()), "route_weights must be a tensor"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
