import dataclasses

import pytest
import torch
from kda_backends import BACKENDS, CPU_BF16, CPU_FP32, CUDA_BF16, CUDA_FP16, on
from kda_cases import CASES, HARD, SCHEDULES
from kda_judge import Verdict, exact, limits, run

from tercet.kda import _native, chunk_kda, fused_recurrent_kda

GATE_GRADIENTS = ("dg", "dA_log", "ddt_bias")


def gate_gradient_norms(case, backend):
    """A saturated gate's gradients are far below float16's range, so there they are set against the plain inputs'."""
    if not case.gate_is_saturated or backend.dtype != torch.float16:
        return None
    plain = exact(dataclasses.replace(case, changes=()).build(backend))
    return {name: plain[name].norm() for name in GATE_GRADIENTS}


def table(backends, cases):
    rows = [b.param(case, name=case.name.replace(" ", "_")) for case in cases for b in backends if case.runs_on(b)]
    return pytest.mark.parametrize(("backend", "case"), rows)


def check(backend, case):
    x = case.build(backend)
    want = exact(x)
    verdict = Verdict(limits(backend.dtype, case.fla_errors))
    if case.decodes_on(backend):
        verdict.compare("decode", run(fused_recurrent_kda, x, gradients=False), want)
    verdict.compare("prefill", run(chunk_kda, x, gradients=False), want)
    verdict.compare("train", run(chunk_kda, x), want, gate_gradient_norms(case, backend))
    verdict.settle()


@table(BACKENDS, CASES)
def test_case(backend, case):
    check(backend, case)


@table((CUDA_BF16, CUDA_FP16), SCHEDULES)
def test_schedule(backend, case):
    check(backend, case)


@table((CUDA_BF16, CUDA_FP16), CASES + SCHEDULES)
def test_portable_kernels(backend, case, monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TERCET_KDA_PORTABLE", "1")
            _native.library().force_portable(True)
            check(backend, case)
    finally:
        _native.library().force_portable(_native.is_portable_forced())


@on(CPU_FP32, CPU_BF16)
@pytest.mark.parametrize("case", [case for case in HARD if case.gate_is_saturated], ids=["bounded", "unbounded"])
def test_zero_gradients_of_a_saturated_gate_would_fail(backend, case):
    case = dataclasses.replace(case, tokens=40)
    want = exact(case.build(backend))
    zeros = {name: torch.zeros_like(want[name], dtype=backend.dtype) for name in GATE_GRADIENTS}
    verdict = Verdict(limits(backend.dtype)).compare("zero", zeros, want, gate_gradient_norms(case, backend))
    assert len(verdict.failures) == len(GATE_GRADIENTS)
