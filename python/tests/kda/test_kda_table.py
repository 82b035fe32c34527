import dataclasses

import pytest
from kda_backends import BACKENDS
from kda_cases import CASES
from kda_judge import Verdict, exact, limits, run

from tercet.kda import chunk_kda, fused_recurrent_kda


def gate_gradient_norms(case, backend):
    """A saturated gate's gradients are below 1e-12, so their errors are set against those of the plain inputs."""
    plain = exact(dataclasses.replace(case, changes=()).build(backend))
    return {name: plain[name].norm() for name in ("dg", "dA_log", "ddt_bias")}


@pytest.mark.parametrize(
    ("backend", "case"),
    [b.param(case, name=case.name.replace(" ", "_")) for case in CASES for b in BACKENDS if case.runs_on(b)],
)
def test_case(backend, case):
    x = case.build(backend)
    want = exact(x)
    norms = gate_gradient_norms(case, backend) if case.gate_is_saturated else None
    verdict = Verdict(limits(backend.dtype, case.fla_errors))
    verdict.compare("decode", run(fused_recurrent_kda, x, gradients=False), want)
    verdict.compare("prefill", run(chunk_kda, x, gradients=False), want)
    verdict.compare("train", run(chunk_kda, x), want, norms)
    verdict.settle()
