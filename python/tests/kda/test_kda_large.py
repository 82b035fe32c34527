"""Inputs that are very long, or whose offsets do not fit in 32 bits."""

import fcntl
import gc
import math

import pytest
import torch
from kda_backends import CPU_BF16, CUDA_BF16, on
from kda_cases import PER_SEQUENCE, PER_TOKEN, Case, remembering
from kda_judge import INPUTS, Verdict, allocating_with, evaluate, exact, keywords, limits, run

from tercet.kda import _memory, chunk_kda, fused_recurrent_kda, reference

# The plain gate takes over 1 from the log of the state at each token on average, so 256 tokens forget all of it.
WARM_UP, TAIL = 256, 256
GPU_BUDGET = 48 * 2**30


@pytest.fixture(autouse=True)
def one_at_a_time(tmp_path_factory):
    """These tests take gigabytes each, so parallel workers take turns."""
    with (tmp_path_factory.getbasetemp().parent / "tercet-large-tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


def spread(x, names, axis):
    """Moves tensors into one buffer, with the last fifth of `axis` past element 2^31. Little of it is ever touched."""
    first = x[names[0]]
    last_index = first.shape[axis] - 1
    stride = int(2**31 / (0.8 * last_index)) // 64 * 64
    buffer = first.new_empty(last_index * stride + sum(x[name].numel() + 64 for name in names))
    offset = 0
    for name in names:
        slab = x[name].select(axis, 0).contiguous()
        strides = (*slab.stride()[:axis], stride, *slab.stride()[axis:])
        x[name] = buffer.as_strided(x[name].shape, strides, offset).copy_(x[name])
        offset += (slab.numel() + 63) // 64 * 64


@on(CPU_BF16, CUDA_BF16)
@pytest.mark.parametrize(
    ("names", "axis"),
    [(PER_TOKEN, 0), (PER_TOKEN, 1), (PER_TOKEN, 2), (PER_SEQUENCE, 0)],
    ids=["batch", "tokens", "heads", "states"],
)
def test_strides_past_32_bits(backend, names, axis):
    x = remembering("", tokens=150, batch=3).build(backend)
    want = exact(x)
    spread(x, names, axis)
    verdict = Verdict(limits(backend.dtype))
    verdict.compare("decode", run(fused_recurrent_kda, x, gradients=False), want)
    verdict.compare("train", run(chunk_kda, x), want).settle()


def long_input(backend, tokens, heads):
    """q, k, v, g and grad_o are shifted views of one buffer, to save memory."""
    x = Case(tokens=1, heads=(heads, heads)).build(backend)
    generator = torch.Generator(backend.device).manual_seed(1)
    like = {"generator": generator, "device": backend.device, "dtype": backend.dtype}
    buffer = torch.randn(1, tokens + 4000, heads, 128, **like)
    x |= {name: buffer.narrow(1, 1000 * i, tokens) for i, name in enumerate(("q", "k", "v", "g", "grad_o"))}
    return x | {"beta": torch.randn(1, tokens, heads, **like)}


def near_the_end(tensors, tokens):
    """The last tokens of the last four heads."""
    end = dict(tensors)
    for name, tensor in tensors.items():
        if name in PER_TOKEN or name in ("o", "dq", "dk", "dv", "dg", "dbeta"):
            end[name] = tensor[:, -tokens:, -4:].clone()
        elif name in (*PER_SEQUENCE, "state"):
            end[name] = tensor[:, -4:]
        elif name in ("A_log", "dt_bias"):
            end[name] = tensor[-4 if name == "A_log" else -4 * 128 :]
        elif name in ("dA_log", "ddt_bias", "dinitial_state"):  # these depend on the start
            del end[name]
    return end


def check_the_end(backend, x, functions, gradients):
    want = near_the_end(exact(near_the_end(x, WARM_UP + TAIL), gradients), TAIL)
    verdict = Verdict(limits(backend.dtype))
    for function in functions:
        verdict.compare(function.__name__, near_the_end(evaluate(function, x, gradients), TAIL), want)
    verdict.settle()


@on(CPU_BF16, CUDA_BF16)
def test_a_million_tokens(backend):
    x = long_input(backend, 2**20 + 37, heads=1 if backend.device == "cpu" else 4)
    check_the_end(backend, x, [chunk_kda], gradients=False)


@on(CUDA_BF16)
def test_a_million_tokens_and_their_gradients_at_twelve_heads(backend):
    if torch.cuda.mem_get_info()[1] < GPU_BUDGET:
        pytest.skip(f"needs {GPU_BUDGET / 2**30:.0f} GiB of GPU memory")
    check_the_end(backend, long_input(backend, 2**20, heads=12), [chunk_kda], gradients=True)


def in_short_calls(initial_state, **call):
    """No call of 2,048 tokens is split."""
    outputs = []
    for parts in zip(*(call[name].split(2048, dim=1) for name in INPUTS[:5]), strict=True):
        o, initial_state = chunk_kda(**call | dict(zip(INPUTS, parts, strict=False)), initial_state=initial_state)
        outputs.append(o)
    return torch.cat(outputs, dim=1), initial_state


@on(CUDA_BF16)
def test_a_state_that_outlasts_a_million_tokens(backend):
    x = long_input(backend, 2**20, heads=2)
    x |= {"g": x["g"] - 18, "beta": x["beta"] - 10}
    got, verdict = evaluate(chunk_kda, x), Verdict(limits(backend.dtype))
    o, state = reference.chunked_kda(**keywords(x), dtype=torch.float64)
    assert torch.cosine_similarity(state.flatten(), x["initial_state"].flatten(), dim=0) > 0.5
    verdict.compare("end", {"o": got["o"][:, -4096:], "state": got["state"]}, {"o": o[:, -4096:], "state": state})
    # The reference's own gradients would not fit.
    verdict.compare("short calls", got, evaluate(in_short_calls, x)).settle()


@on(CUDA_BF16)
@pytest.mark.parametrize("gradients", [False, True], ids=["forward", "backward"])
def test_more_than_2_to_the_31_elements(backend, gradients):
    gc.collect()
    torch.cuda.empty_cache()
    allocate = _memory.allocate

    def within_budget(like, shape=None, dtype=None):
        total = torch.cuda.memory_allocated() + (like.nbytes if shape is None else math.prod(shape) * dtype.itemsize)
        if total > GPU_BUDGET:
            pytest.skip(f"needs over {total / 2**30:.0f} GiB of GPU memory")
        return allocate(like, shape, dtype)

    x = long_input(backend, 2**17 + 1000, heads=128)
    functions = [chunk_kda] if gradients else [chunk_kda, fused_recurrent_kda]
    with allocating_with(within_budget), torch.autograd.set_multithreading_enabled(False):
        check_the_end(backend, x, functions, gradients)
