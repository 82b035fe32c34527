"""Runs the convolution or the gated norm in poisoned memory, and judges every element against float64."""

import contextlib

import torch
from kda_backends import CPU_BF16, CPU_FP32, CUDA_BF16, CUDA_FP16, Backend, on
from kda_judge import poisoned_memory

on_every_backend = on(
    CPU_FP32, CPU_BF16, Backend("cpu", torch.float16), CUDA_BF16, CUDA_FP16, Backend("cuda", torch.float32)
)


def random(backend, *shape, dtype=None):
    return torch.randn(*shape).to(backend.device, dtype or backend.dtype)


def evaluate(function, call):
    """The outputs, and the gradient of each float tensor in the call, by name."""
    leaves = {n: x.detach().requires_grad_() for n, x in call.items() if torch.is_tensor(x) and x.is_floating_point()}
    outputs = function(**call | leaves)
    outputs = [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if x is not None]
    generator = torch.Generator().manual_seed(0)
    sent = [(torch.randint(-128, 128, x.shape, generator=generator) / 64).to(x) for x in outputs]  # exact in any type
    gradients = torch.autograd.grad(outputs, list(leaves.values()), sent, materialize_grads=True)
    results = dict(zip(("y", "final_state"), outputs, strict=False))
    return {n: x.detach() for n, x in (results | dict(zip(("d" + n for n in leaves), gradients, strict=True))).items()}


def run(function, call):
    with poisoned_memory():
        return evaluate(function, call)


def in_float64(call):
    return {n: x.cpu().double() if x.is_floating_point() else x.cpu() for n, x in call.items() if torch.is_tensor(x)}


def assert_exact_to_rounding(got, want, name="y"):
    """Each element may be off by its one rounding, and by float32's error in a sum of typical size."""
    typical = want.square().mean().sqrt().item() if want.numel() else 0
    kind = torch.finfo(got.dtype)
    torch.testing.assert_close(
        got.cpu().double(),
        want,
        rtol=kind.eps / 2 + 2e-6,
        atol=1e-5 * typical + kind.smallest_normal * kind.eps,
        msg=lambda message: f"{name}: {message}",
    )


def check(function, reference, call):
    got, want = run(function, call), evaluate(reference, call | in_float64(call))
    assert got.keys() == want.keys()
    for name, result in got.items():
        assert result.dtype == call.get(name[1:], call["x"]).dtype, name
        assert_exact_to_rounding(result, want[name], name)


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def captured(function):
    """A CUDA graph of the function, and its results, which each replay refreshes."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results
