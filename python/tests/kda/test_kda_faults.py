"""Faults that other implementations have had, where a row of the table cannot show them."""

import pytest
import torch
from kda_backends import CPU_BF16, CUDA_BF16, CUDA_FP16, on, on_each_device, on_every_backend
from kda_cases import GATES, PER_SEQUENCE, PER_TOKEN, Case, fill, remembering, without
from kda_judge import FLOAT32_LIMIT, INPUTS, Verdict, exact, keywords, limits, run

from tercet.kda import chunk_kda, fused_recurrent_kda

both_functions = pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda], ids=["chunk", "recurrent"])


@on_every_backend
@both_functions
@pytest.mark.parametrize("gate", GATES)
def test_later_tokens_change_no_bit_of_earlier_outputs(backend, function, gate):
    x = remembering("", tokens=150, options=GATES[gate]).build(backend)
    other = Case(tokens=150, options=GATES[gate], seed=1).build(backend)
    other["g"] = other["g"] * 500 if gate == "precomputed" else other["g"] * 10 + 30
    before = run(function, x, gradients=False)["o"]
    leaks = {}
    for start in (1, 7, 8, 9, 16, 17, 31, 33, 50, 63, 64, 65, 100, 149):
        future = {name: torch.cat([x[name][:, :start], other[name][:, start:]], 1) for name in PER_TOKEN}
        after = run(function, x | future, gradients=False)["o"]
        assert not torch.equal(after[:, start], before[:, start])
        if changed := (after != before)[0, :start].flatten(1).any(1).nonzero().flatten().tolist():
            leaks[start] = changed
    assert not leaks, "by the first changed token, the earlier tokens whose outputs changed"


@on_every_backend
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "batch"])
def test_nan_stays_in_its_own_sequence(backend, packed):
    case = remembering("", tokens=(70, 21, 100)) if packed else remembering("", tokens=70, batch=3)
    x = case.build(backend)
    want = exact(x)
    spoiled = (slice(None), slice(70, 91)) if packed else 1
    for name in PER_TOKEN:
        x[name][spoiled] = torch.nan
    for name in PER_SEQUENCE:
        x[name][1] = torch.nan

    def of_the_others(results):
        kept = {name: result.clone() for name, result in results.items() if name not in ("dA_log", "ddt_bias")}
        for name, result in kept.items():
            result[1 if name.endswith("state") else spoiled] = 0
        return kept

    verdict = Verdict(limits(backend.dtype))
    verdict.compare("decode", of_the_others(run(fused_recurrent_kda, x, gradients=False)), of_the_others(want))
    verdict.compare("train", of_the_others(run(chunk_kda, x)), of_the_others(want)).settle()


@on_every_backend
@both_functions
def test_an_empty_sequence_keeps_its_state_exactly(backend, function):
    x = Case(tokens=(0, 70, 0)).build(backend)
    got = run(function, x)
    assert torch.equal(got["state"][::2], x["initial_state"][::2])
    assert torch.equal(got["dinitial_state"][::2], x["grad_state"][::2])


@on(CPU_BF16, CUDA_BF16, CUDA_FP16)
@both_functions
def test_the_sigmoid_of_beta_is_not_rounded_to_bfloat16(backend, function):
    """Rounding it scales every write alike. That bias stands out from other rounding, which averages away."""
    logits = torch.arange(-5, -2, 1 / 32)
    rounding = (logits.sigmoid().bfloat16() / logits.sigmoid() - 1).abs()
    assert rounding.max() > 3e-3
    x = remembering("", without("initial_state"), fill(beta=logits[rounding.argmax()].item())).build(backend)
    got, want = run(function, x, gradients=False), exact(x, gradients=False)
    bias = {name: ((got[name] * want[name]).sum() / want[name].square().sum() - 1).item() for name in got}
    assert all(abs(value) < 1e-3 for value in bias.values()), bias


@on_every_backend
def test_the_state_does_not_drift_over_many_decoding_steps(backend):
    x = Case(tokens=500, heads=(1, 1), changes=(fill(g=-8, A_log=0, dt_bias=0, beta=-7),)).build(backend)
    call = keywords(x)
    for token in range(500):
        step = {name: x[name][:, token : token + 1] for name in INPUTS[:5]}
        _, call["initial_state"] = fused_recurrent_kda(**call | step)
    verdict = Verdict({"o": FLOAT32_LIMIT, "state": FLOAT32_LIMIT})
    verdict.compare("decode", {"state": call["initial_state"]}, exact(x, gradients=False)).settle()


@on_each_device
@both_functions
def test_inputs_are_left_as_they_were(backend, function):
    x = remembering("", tokens=(70, 30)).build(backend)
    copies = {name: value.clone() for name, value in x.items() if torch.is_tensor(value)}
    run(function, x)
    assert [name for name, copy in copies.items() if not torch.equal(x[name], copy)] == []
