"""The references, on which every other test rests."""

import math

import pytest
import torch
from kda_backends import CPU_FP32
from kda_cases import GATE_RANGES, HARD, OPTIONS, PACKED, Case, remembering
from kda_judge import INPUTS, Verdict, evaluate, exact, in_float64, keywords, limits, relative_error

from tercet.kda.reference import chunked_kda, recurrent_kda


def small(case):
    tokens = case.tokens[:20] if isinstance(case.tokens, tuple) else min(case.tokens, 70)
    return Case(**vars(case) | {"tokens": tokens, "sizes": (8, 6)})


@pytest.mark.parametrize("case", [*HARD, *GATE_RANGES, *OPTIONS, *PACKED], ids=lambda case: case.name.replace(" ", "_"))
def test_chunks_agree_with_the_token_loop(case):
    x = small(case).build(CPU_FP32)
    want = evaluate(recurrent_kda, in_float64(x))
    Verdict(dict.fromkeys(want, 1e-9)).compare("chunked", exact(x), want).settle()


def test_two_tokens_worked_by_hand():
    q, k, v = (torch.tensor(x).view(1, 2, 1, -1) for x in ([[1.0, 1], [2, 1]], [[1.0, 0], [0.6, 0.8]], [4.0, 3]))
    g = torch.tensor([[0, 0], [math.log(0.5), 0]]).view(1, 2, 1, 2)
    o, state = recurrent_kda(q, k, v, g, torch.full((1, 2, 1), 0.5), scale=1.0, output_final_state=True)
    # S = (2, 0), which decays to (1, 0); then u = (3 - 0.6) / 2 = 1.2.
    assert state.flatten().tolist() == pytest.approx([1.72, 0.96])
    assert o.flatten().tolist() == pytest.approx([2, 4.4])


@pytest.mark.parametrize("lower_bound", [None, -3.0])
def test_fused_options_follow_their_formulas(lower_bound):
    x = in_float64(Case(tokens=20, heads=(2, 4), sizes=(8, 6), options={"lower_bound": lower_bound}).build(CPU_FP32))
    o, state = recurrent_kda(**keywords(x), allow_neg_eigval=True)

    q, k = (x[name][:, :, [0, 0, 1, 1]] for name in "qk")
    q, k = (a / (a.square().sum(-1, keepdim=True) + 1e-6).sqrt() for a in (q, k))
    rate, raw = x["A_log"].exp()[:, None], x["g"] + x["dt_bias"].view(4, 8)
    g = -rate * raw.exp().log1p() if lower_bound is None else lower_bound / (1 + (-rate * raw).exp())
    beta = 2 / (1 + (-x["beta"]).exp())
    want_o, want_state = recurrent_kda(q, k, x["v"], g, beta, 8**-0.5, x["initial_state"].mT, True)
    torch.testing.assert_close((o, state), (want_o, want_state.mT), rtol=1e-10, atol=1e-12)


def test_packed_sequences_are_independent():
    x = keywords(remembering("", tokens=(9, 0, 70), sizes=(8, 6)).build(CPU_FP32))
    o, state = recurrent_kda(**x)
    for index, span in enumerate((slice(0, 9), slice(9, 9), slice(9, 79))):
        alone = {name: x[name][:, span] for name in INPUTS[:5]} | {"initial_state": x["initial_state"][[index]]}
        torch.testing.assert_close((o[:, span], state[[index]]), recurrent_kda(**x | alone | {"cu_seqlens": None}))


def test_float32_form_ignores_autocast():
    x = remembering("", sizes=(16, 16)).build(CPU_FP32)
    with torch.autocast("cpu", torch.bfloat16):
        got = evaluate(chunked_kda, x, gradients=False)
    Verdict(limits(torch.float32)).compare("float32", got, exact(x)).settle()


@pytest.mark.parametrize("spoiled", [1.001, torch.nan, torch.inf])
def test_the_judge_reports_every_wrong_tensor(spoiled):
    want = {name: torch.ones(3, dtype=torch.float64) for name in ("o", "state", "dq")}
    got = {"o": torch.full((3,), spoiled), "state": torch.ones(3), "dq": torch.tensor([1, 1, spoiled])}
    with pytest.raises(AssertionError, match=r"^x o \S+, x dq \S+\n"):
        Verdict(limits(torch.float32)).compare("x", got, want).settle()
    assert relative_error(torch.ones(1), torch.zeros(1)) == math.inf
