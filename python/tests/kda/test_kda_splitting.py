"""What must hold however a GPU cuts sequences into pieces. The table has the accuracy of split sequences."""

import pytest
import torch
from kda_backends import CPU_FP32, CUDA_BF16, CUDA_FP16, on
from kda_cases import PER_SEQUENCE, PER_TOKEN, Case, add, boundaries
from kda_judge import Verdict, assert_within_limits, evaluate, exact, keywords, limits, poisoned_memory, run

from tercet.kda import chunk_kda, reference

LASTING = (add(g=-12, beta=-3),)
OF_TOKENS = ("o", "dq", "dk", "dv", "dg", "dbeta")
# Up to 32 sequences are listed by each block, and more by a kernel of their own.
few_and_many = pytest.mark.parametrize("more", [0, 40], ids=["few", "many"])


def alone_and_in_company(backend, lengths, heads, **options):
    """The results of the second sequence."""
    x = Case(tokens=lengths, heads=(heads, heads), sizes=(64, 64), options=options, changes=LASTING).build(backend)
    tokens = slice(lengths[0], lengths[0] + lengths[1])
    own = {name: x[name][:, tokens] for name in PER_TOKEN} | {name: x[name][1:2] for name in PER_SEQUENCE}
    alone, together = run(chunk_kda, x | own | {"cu_seqlens": None}), run(chunk_kda, x)
    together = {name: together[name][:, tokens] for name in OF_TOKENS} | {
        name: together[name][1:2] for name in ("state", "dinitial_state")
    }
    return {name: alone[name] for name in together}, together


@on(CUDA_BF16, CUDA_FP16)
@few_and_many
def test_batch_invariant_bits_do_not_depend_on_neighbours(backend, more):
    lengths = (9001, 5000, 3, 20000) + (1,) * more
    torch.testing.assert_close(*alone_and_in_company(backend, lengths, 8, batch_invariant=True), rtol=0, atol=0)
    alone, together = alone_and_in_company(backend, lengths, 8, batch_invariant=False)
    assert not torch.equal(alone["state"], together["state"]), "this batch does not show that the option matters"


@on(CPU_FP32, CUDA_BF16)
def test_sequences_that_are_not_split_never_depend_on_neighbours(backend):
    torch.testing.assert_close(*alone_and_in_company(backend, (21, 300, 70), 2), rtol=0, atol=0)


@on(CUDA_BF16)
def test_bits_do_not_depend_on_how_many_blocks_share_a_head(backend):
    x = Case(tokens=100, batch=70, heads=(2, 2), changes=LASTING).build(backend)
    alone, together = run(chunk_kda, x | {n: x[n][:1] for n in (*PER_TOKEN, *PER_SEQUENCE)}), run(chunk_kda, x)
    for name in (*OF_TOKENS, "state", "dinitial_state"):
        assert torch.equal(alone[name], together[name][:1]), name


@on(CUDA_BF16)
def test_split_gradients_repeat_bit_for_bit(backend):
    x = Case(tokens=(6000, 6000, 6000, 100, 100), changes=LASTING).build(backend)
    first = run(chunk_kda, x)
    for _ in range(3):
        torch.testing.assert_close(run(chunk_kda, x), first, rtol=0, atol=0)


@on(CUDA_BF16)
@pytest.mark.parametrize("tokens", [2500, (100, 2450, 33)], ids=["batch", "packed"])
def test_intermediate_states_of_a_split_sequence(backend, tokens):
    case = Case(tokens=tokens, batch=2 if tokens == 2500 else 1, heads=(2, 2), sizes=(64, 64), changes=LASTING)
    call = keywords(case.build(backend)) | {"return_intermediate_states": True}
    with torch.no_grad(), poisoned_memory():
        got = chunk_kda(**call)[2]
    assert_within_limits(backend, {"state": got}, {"state": reference.chunked_kda(**call, dtype=torch.float64)[2]})


@on(CUDA_BF16)
@few_and_many
def test_a_graph_splits_anew_when_lengths_change(backend, more):
    x = Case(tokens=(2000, 2000, 2000) + (0,) * more, heads=(2, 2), changes=LASTING).build(backend)
    evaluate(chunk_kda, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = evaluate(chunk_kda, x)
    verdict = Verdict(limits(backend.dtype))
    for lengths in ((6000, 0, 0), (10, 2500, 3490), (500, 500, 500)):
        x["cu_seqlens"].copy_(boundaries((0,) * more + lengths, "cuda"))
        graph.replay()
        # The reference pads every sequence to the longest, which for many takes tens of gigabytes.
        verdict.compare(str(lengths), results, evaluate(chunk_kda, x) if more else exact(x))
    verdict.settle()


@on(CUDA_BF16)
@pytest.mark.parametrize("batch_invariant", [False, True])
@few_and_many
def test_overlapping_long_sequences_write_nothing_out_of_bounds(backend, batch_invariant, more):
    case = Case(
        tokens=(5000,) + (0,) * (8 + more), heads=(1, 1), sizes=(64, 64), options={"batch_invariant": batch_invariant}
    )
    x = case.build(backend)
    before = run(chunk_kda, x)
    run(chunk_kda, x | {"cu_seqlens": torch.tensor([0, 5000] * (5 + more // 2), device="cuda")})
    torch.testing.assert_close(run(chunk_kda, x), before, rtol=0, atol=0)
