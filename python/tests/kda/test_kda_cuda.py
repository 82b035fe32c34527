"""What only the GPU path promises: graph capture, streams, and safety from boundaries that the host never sees."""

import concurrent.futures

import pytest
import torch
from kda_backends import CUDA_BF16
from kda_cases import GATES, boundaries, remembering
from kda_judge import Verdict, assert_within_limits, evaluate, exact, keywords, limits, poisoned_memory, run

from tercet.kda import chunk_kda, fused_recurrent_kda, reference

pytestmark = pytest.mark.gpu


def train_and_decode(x, runner=evaluate):
    return {"train": runner(chunk_kda, x), "decode": runner(fused_recurrent_kda, x, gradients=False)}


def compare_all(verdict, label, results, want):
    for name, got in results.items():
        verdict.compare(f"{label} {name}", got, want)


@pytest.mark.parametrize("gate", GATES)
def test_a_graph_replays_with_new_values_and_lengths(gate):
    x = remembering("", tokens=(100, 100, 50, 50), options=GATES[gate]).build(CUDA_BF16)
    train_and_decode(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = train_and_decode(x)

    verdict = Verdict(limits(torch.bfloat16))
    for seed, lengths in enumerate([(1, 65, 129, 105), (300, 0, 0, 0), (70, 30, 0, 0)], 1):
        fresh = remembering("", tokens=(300, 0, 0, 0), options=GATES[gate], seed=seed).build(CUDA_BF16)
        fresh["cu_seqlens"] = boundaries(lengths, "cuda")
        for name, value in fresh.items():
            if torch.is_tensor(value):
                x[name].copy_(value)
        graph.replay()
        compare_all(verdict, str(lengths), results, exact(fresh))
    verdict.settle()


@pytest.mark.parametrize(
    "values",
    [(0, 70, 150, 150), (20, 70, 150, 200), (-5, 70, 150, 999), (-(2**40), 70, 2**32 + 100, 2**62), (0, 0, 0, 0)],
    ids=["padded_end", "padded_start", "outside", "far_outside", "all_padding"],
)
def test_boundaries_are_clamped_and_padding_gets_zeros(values):
    x = remembering("", tokens=(70, 80, 50)).build(CUDA_BF16) | {"cu_seqlens": torch.tensor(values, device="cuda")}
    clamped = x["cu_seqlens"].clamp(0, 200)
    results = train_and_decode(x, run)
    verdict = Verdict(limits(torch.bfloat16))
    compare_all(verdict, "clamped", results, exact(x | {"cu_seqlens": clamped}))
    verdict.settle()
    for padding in (slice(0, int(clamped[0])), slice(int(clamped[-1]), 200)):
        assert not results["decode"]["o"][:, padding].any()
        assert [n for n in ("o", "dq", "dk", "dv", "dg", "dbeta") if results["train"][n][:, padding].any()] == []


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("sequences", [12, 60])
def test_senseless_boundaries_write_nothing_out_of_bounds(dtype, sequences):
    x = remembering("", tokens=(600 // sequences,) * sequences).build(CUDA_BF16)
    extreme = torch.iinfo(dtype)
    generator = torch.Generator().manual_seed(0)
    for values in (
        torch.tensor([0, 600] * (sequences // 2) + [0]),  # half the sequences are each over all the tokens
        torch.arange(600, -1, -600 // sequences),
        torch.tensor([extreme.min, extreme.max] * (sequences // 2) + [-1]),
        *torch.randint(-100, 700, (5, sequences + 1), generator=generator),
    ):
        senseless = x | {"cu_seqlens": values.to("cuda", dtype)}
        train_and_decode(senseless, run)
        with torch.no_grad(), poisoned_memory():
            chunk_kda(**keywords(senseless), return_intermediate_states=True, use_graph=True)
    assert_within_limits(CUDA_BF16, run(chunk_kda, x), exact(x))


def test_kernels_run_on_the_current_stream_without_waiting_for_it():
    x = remembering("", tokens=(70, 130)).build(CUDA_BF16)
    late = x | {"v": torch.full_like(x["v"], torch.nan), "cu_seqlens_cpu": x["cu_seqlens"].cpu()}
    train_and_decode(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # cycles
        late["v"].copy_(x["v"])
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = train_and_decode(late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    verdict = Verdict(limits(torch.bfloat16))
    compare_all(verdict, "side stream", results, exact(x))
    verdict.settle()


def test_a_thread_that_has_not_used_cuda():
    x = remembering("").build(CUDA_BF16)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        got = pool.submit(evaluate, chunk_kda, x).result()
    assert_within_limits(CUDA_BF16, got, exact(x))


def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = remembering("").build(CUDA_BF16._replace(device="cuda:1"))
    assert_within_limits(CUDA_BF16, run(chunk_kda, x), exact(x))
    assert torch.cuda.current_device() == 0


def test_intermediate_states_of_more_sequences_than_a_warp_has_lanes():
    case = remembering("", tokens=tuple(i * i % 101 for i in range(70)), heads=(1, 1), sizes=(64, 64))
    call = keywords(case.build(CUDA_BF16)) | {"chunk_size": 32, "return_intermediate_states": True}
    with torch.no_grad(), poisoned_memory():
        got = chunk_kda(**call)[2]
    assert_within_limits(CUDA_BF16, {"state": got}, {"state": reference.chunked_kda(**call, dtype=torch.float64)[2]})
