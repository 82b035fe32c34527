"""Runs a call that kda_cases built, and judges its results against float64."""

import contextlib
import math
from unittest import mock

import torch

from tercet.kda import _memory, reference

INPUTS = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")

FLOAT32_LIMIT = 1e-4
HALF_OUTPUT_LIMIT = 5e-3  # or 1.25 times FLA's error, where that is more
HALF_GRADIENT_LIMITS = {"dq": 8e-3, "dk": 8e-3, "dv": 8e-3, "dinitial_state": 8e-3} | {
    "dg": 2e-2,
    "dbeta": 2e-2,
    "dA_log": 2e-2,
    "ddt_bias": 2e-2,
}

_FENCE_BYTES = 1 << 16
_POISON = 0xFF  # NaN in every float type


def allocating_with(allocate):
    return mock.patch.multiple(_memory, allocate=allocate, LIBRARY_ALLOCATES=False)


@contextlib.contextmanager
def poisoned_memory():
    """Outputs and workspaces start as NaN, between fences that no kernel may touch."""
    buffers = []

    def allocate(like, shape=None, dtype=None):
        shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
        size = math.prod(shape) * dtype.itemsize
        buffers.append(like.new_full((size + 2 * _FENCE_BYTES,), _POISON, dtype=torch.uint8))
        return like.new_empty(0, dtype=dtype).set_(buffers[-1].untyped_storage(), _FENCE_BYTES // dtype.itemsize, shape)

    with allocating_with(allocate):
        yield
    assert buffers, "no kernel ran"
    fences = torch.cat([fence for buffer in buffers for fence in (buffer[:_FENCE_BYTES], buffer[-_FENCE_BYTES:])])
    assert (fences == _POISON).all(), "a kernel wrote outside its outputs or its workspace"


def keywords(x):
    return {name: value for name, value in x.items() if not name.startswith("grad_")}


def evaluate(function, x, gradients=True):
    """Returns o, state and each input's gradient (dq, dk, ...) by name, without those that are absent."""
    leaves = {name: x[name].detach().requires_grad_() for name in INPUTS if gradients and x[name] is not None}
    o, state = function(**keywords(x) | leaves)
    assert (state is not None) == x["output_final_state"]
    results = {"o": o} if state is None else {"o": o, "state": state}
    if gradients:
        sent = {name: x[f"grad_{name}"] for name in results if x[f"grad_{name}"] is not None}
        found = torch.autograd.grad(
            [results[name] for name in sent],
            list(leaves.values()),
            [gradient.to(results[name].dtype) for name, gradient in sent.items()],
            materialize_grads=True,
        )
        results |= {f"d{name}": gradient for name, gradient in zip(leaves, found, strict=True)}
    return {name: result.detach() for name, result in results.items()}


def run(function, x, gradients=True):
    with poisoned_memory():
        results = evaluate(function, x, gradients)
    types = {"o": x["q"].dtype, "state": torch.float32} | {f"d{n}": x[n].dtype for n in INPUTS if x[n] is not None}
    assert {name: result.dtype for name, result in results.items()} == {name: types[name] for name in results}
    return results


def in_float64(x):
    return x | {name: x[name].double() for name in INPUTS if x[name] is not None}


def exact(x, gradients=True):
    """The float64 answer. test_kda_reference.py checks this chunked form against the token loop."""
    chunk_size = 32 if x["q"].is_cuda else 8
    call = in_float64(x) | {"dtype": torch.float64, "chunk_size": chunk_size}
    call.pop("batch_invariant", None)
    return evaluate(reference.chunked_kda, call, gradients)


def limits(dtype, fla_errors=(0, 0)):
    if dtype == torch.float32:
        return dict.fromkeys(("o", "state", *HALF_GRADIENT_LIMITS), FLOAT32_LIMIT)
    outputs = {name: max(1.25 * e, HALF_OUTPUT_LIMIT) for name, e in zip(("o", "state"), fla_errors, strict=True)}
    return outputs | HALF_GRADIENT_LIMITS


def relative_error(got, want, norm=None):
    """In the L2 norm. What is finer than the smallest number of got's type does not count."""
    kind = torch.finfo(got.dtype)
    error = ((got.double() - want).abs() - kind.smallest_normal * kind.eps / 2).clamp(min=0).norm()
    return 0.0 if error == 0 else (error / (want.norm() if norm is None else norm)).item()


class Verdict:
    """Gathers the errors of many tensors, so that one failure shows them all."""

    def __init__(self, limits):
        self.limits, self.lines, self.failures = limits, [], []

    def compare(self, label, got, want, norms=None):
        for name, result in got.items():
            assert result.shape == want[name].shape, f"{label} {name}"
            limit = self.limits[name]
            if self.limits["o"] == FLOAT32_LIMIT and result.dtype.itemsize == 2:
                limit = HALF_GRADIENT_LIMITS[name]  # the gradient of a half-precision input of a float32 call
            error = relative_error(result, want[name], (norms or {}).get(name))
            line = f"{label} {name}: {error:.2e} (limit {limit:.2e})"
            if not error <= limit:
                self.failures.append(f"{label} {name} {error:.1e}")
                line += f"  FAILS: {_describe(result, want[name])}"
            self.lines.append(line)
        return self

    def settle(self):
        assert self.lines, "nothing was compared"
        report = "\n".join(self.lines)
        if self.failures:
            raise AssertionError(f"{', '.join(self.failures)}\n{report}")
        print(report)


def assert_within_limits(backend, got, want):
    Verdict(limits(backend.dtype)).compare("result", got, want).settle()


def _describe(got, want):
    miss = (got.double() - want).abs().nan_to_num(torch.inf, torch.inf)
    worst = tuple(int(i) for i in torch.unravel_index(miss.argmax(), miss.shape))
    return (
        f"{int((~got.isfinite()).sum())} of {list(got.shape)} not finite; "
        f"worst at {list(worst)}: {got[worst].item():.4g} for {want[worst].item():.4g}"
    )
