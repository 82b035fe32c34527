"""Communication in pieces, beside the products."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from ep_cases import CASES, Case
from ep_ranks import GPU_NODES, NCCL, PEER, SHARED, fill_new_tensors_with_nan, on, run_ranks

from tercet import ep
from tercet.ep import _moe, _overlap

WIDE = Case("wide", (3000, 2500, 40), experts=9, top_k=4, width=1544)


def step(layer, case, rank):
    """The output and every gradient; then the input's gradient with frozen experts, and the output without autograd."""
    x, ids, weights = (t.to(layer.down.device) for t in case.inputs(rank, layer.down.dtype))
    leaves = (x.requires_grad_(), weights.requires_grad_(), layer.gate_up, layer.down)
    output = layer(x, ids, weights)
    results = [output.detach(), *torch.autograd.grad(output, leaves, x.detach())]
    layer.requires_grad_(False)
    results += torch.autograd.grad(layer(x, ids, weights), (x, weights), x.detach())
    layer.requires_grad_(True)
    with torch.no_grad():
        results.append(layer(x, ids, weights))
    layer.check()
    return results


def make_layer(backend, case, inner, dtype, **options):
    return case.layer(inner, dtype=dtype, **backend.options, **options)


def cut_anywhere(rank, backend):
    fill_new_tensors_with_nan()
    for index, whole_case in enumerate(CASES):
        case = whole_case.for_ranks(dist.get_world_size())
        layers = [make_layer(backend, case, 16, torch.float32, overlap=overlap) for overlap in (False, True)]
        _moe.choose_schedule = lambda *_, index=index: _overlap.Schedule((1 + index, 17, 60), (5, 64 + index), 0)
        for got, expected in zip(step(layers[1], case, rank), step(layers[0], case, rank), strict=True):
            # A CPU's products choose their order of summing by their size.
            assert (got - expected).norm() <= 1e-6 * expected.norm(), case.name


def test_any_cuts_of_rows_and_columns_give_the_same_layer():
    run_ranks(3, SHARED, cut_anywhere)


def compare_bits(rank, backend, cases):
    fill_new_tensors_with_nan()
    _overlap._LEAST_BYTES = 0
    forks = []
    for case in (whole_case.for_ranks(dist.get_world_size()) for whole_case in cases):
        for keeps in (False, True) if case.name == WIDE.name else (False,):
            runs = []
            for options in ({"overlap": False}, {}, {"num_sms": 5}):
                layer = make_layer(backend, case, 136, torch.bfloat16, **options)
                with ep.keep_copies(layer, 1) if keeps else contextlib.nullcontext(), count_forks() as count:
                    runs.append(step(layer, case, rank))
                forks.append(count[0] > 0)
            assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:]), case.name
    assert forks == [False, True, True] * (len(forks) // 3)


@contextlib.contextmanager
def count_forks():
    count, beside = [0], _overlap.Overlapped._beside

    def counted(*arguments):
        count[0] += 1
        beside(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_overlap.Overlapped, "_beside", counted)
        yield count


@on(PEER, NCCL, GPU_NODES)
def test_overlap_changes_no_bit(backend):
    run_ranks(3, backend, compare_bits, (WIDE, *CASES) if backend == PEER else (WIDE,))


def replay(rank, backend):
    _overlap._LEAST_BYTES = 0
    case = WIDE.for_ranks(2)
    x, ids, weights = (t.cuda() for t in case.inputs(rank))

    def run(layer):
        output = layer(x.requires_grad_(), ids, weights)
        return output.detach(), *torch.autograd.grad(output, [x, layer.gate_up, layer.down], x.detach())

    plain, overlapped = (make_layer(backend, case, 136, torch.bfloat16, overlap=x) for x in (False, True))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        run(overlapped)
    with torch.cuda.graph(graph):
        captured = run(overlapped)
    for _ in range(3):
        ids.copy_((ids + 2) % case.experts)
        graph.replay()
        assert all(map(torch.equal, captured, run(plain)))


@on(PEER)
def test_an_overlapped_step_replays_in_a_cuda_graph(backend):
    run_ranks(2, backend, replay)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"overlap": 16}, "True or False"), ({"num_sms": 0}, "from 1 to 64"), ({"overlap": False, "num_sms": 8}, "needs")],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ep.MoE(8, 8, 2, 1, **options)
