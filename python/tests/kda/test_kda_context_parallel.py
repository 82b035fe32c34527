"""Context parallelism, with a real process for each rank."""

import itertools

import ep_ranks
import pytest
import torch
import torch.distributed as dist
from kda_backends import CPU_FP32, CUDA_BF16
from kda_cases import GATES, PER_TOKEN, Case, add, without
from kda_judge import Verdict, evaluate, exact, keywords, limits

from tercet.kda import build_cp_context, chunk_kda

RANKS = 3
LAYOUTS = ("contiguous", "zigzag")
SUMMED = ("dA_log", "ddt_bias")


def make_case(lengths, gate="bounded", **fields):
    options = GATES[gate] | {"output_final_state": False}
    changes = (add(g=-12, beta=-3), without("initial_state"))  # a state outlasts several ranks
    return Case(
        str(lengths), lengths, options=options, changes=changes, **{"heads": (1, 2), "sizes": (64, 64)} | fields
    )


CASES = [
    make_case((240,), sizes=(128, 64)),
    make_case((30, 0, 171, 5, 34), "unbounded", sizes=(33, 100)),
    make_case((80, 40, 120)),  # the boundaries are those of the parts
]
SPLIT_WITHIN_A_RANK = make_case((15000, 900), sizes=(128, 128))


def own_tokens(rank, layout, tokens):
    parts = torch.arange(tokens).chunk(RANKS * (2 if layout == "zigzag" else 1))
    return torch.cat([parts[rank], parts[-1 - rank]]) if layout == "zigzag" else parts[rank]


def check_own_part(rank, transport):
    backend = CUDA_BF16 if transport.device == "cuda" else CPU_FP32
    verdict = Verdict(limits(backend.dtype))
    for case in CASES + [SPLIT_WITHIN_A_RANK] * (transport.device == "cuda"):
        x = case.build(backend)
        want = exact(x)
        for layout in LAYOUTS:
            own = own_tokens(rank, layout, x["q"].shape[1])
            context = build_cp_context(x["cu_seqlens"], dist.group.WORLD, layout=layout)
            part = {name: x[name][:, own] for name in PER_TOKEN} | {"cu_seqlens": None, "cp_context": context}
            got = evaluate(chunk_kda, x | part)
            for name in SUMMED:
                dist.all_reduce(got[name])
            verdict.compare(f"{case.name} {layout}", got, {n: want[n] if n in SUMMED else want[n][:, own] for n in got})
    verdict.settle()

    call = keywords(x | part)
    assert torch.equal(chunk_kda(**call)[0], got["o"])
    with pytest.raises(ValueError, match="no states are returned"):
        chunk_kda(**call | {"output_final_state": True})
    with pytest.raises(ValueError, match="do not make 3 equal parts"):
        build_cp_context(torch.tensor([0, 100]), dist.group.WORLD)
    return len(verdict.lines)


@ep_ranks.on(ep_ranks.GLOO, ep_ranks.NCCL)
def test_ranks_together_give_the_results_of_one(backend):
    counts = ep_ranks.run_ranks(RANKS, backend, check_own_part)
    assert all(a == b > 0 for a, b in itertools.pairwise(counts))
