"""Seeded random combinations of what the table varies one at a time."""

import random

import kda_cases
import pytest
import torch
from kda_backends import on_every_backend
from kda_cases import GATES, PER_TOKEN, Case, add, cast, each, multiply, without
from kda_judge import Verdict, exact, limits, run

from tercet.kda import chunk_kda, fused_recurrent_kda


def random_case(backend, seed, packed=None):
    chance = random.Random(seed)

    def coin():
        return chance.random() < 0.5

    def length():
        return chance.choice([16 * chance.randint(1, 9) + chance.randint(-1, 1), chance.randint(2, 150)])

    options = chance.choice(list(GATES.values())) | {
        "use_qk_l2norm_in_kernel": coin(),
        "use_beta_sigmoid_in_kernel": coin(),
        "state_v_first": coin(),
        "scale": chance.choice([None, 0.3]),
    }
    options["allow_neg_eigval"] = (
        options["use_qk_l2norm_in_kernel"] and options["use_beta_sigmoid_in_kernel"] and coin()
    )
    is_raw = options.get("use_gate_in_kernel", True)
    changes = [add(g=chance.uniform(-6, 0)) if is_raw else multiply(g=chance.uniform(0.1, 10))]
    changes += [without(name) for name in ("A_log", "dt_bias", "initial_state") if chance.random() < 0.25]
    changes += [cast(torch.float32, name) for name in ("g", "beta") if coin()]
    layouts = [kda_cases.inside_nan(8), kda_cases.stored_with_swapped(1, 2), kda_cases.every_other]
    changes += [each(chance.choice(layouts), name) for name in PER_TOKEN if coin()]

    heads = chance.choice([(4, 4), (5, 5), (2, 4), (3, 6), (1, 8)])
    sizes = tuple(chance.randint(8, 80) if backend.device == "cpu" else chance.choice([64, 128]) for _ in "kv")
    if coin() if packed is None else packed:
        lengths = (length(), *(chance.choice([0, 1, length(), length()]) for _ in range(chance.randint(1, 4))))
        return Case("", tuple(chance.sample(lengths, len(lengths))), 1, heads, sizes, options, changes, seed=seed)
    return Case("", length(), chance.randint(1, 3), heads, sizes, options, changes, seed=seed)


@on_every_backend
@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_options_agrees_with_float64(backend, seed):
    x = random_case(backend, seed).build(backend)
    want = exact(x)
    verdict = Verdict(limits(backend.dtype))
    verdict.compare("decode", run(fused_recurrent_kda, x, gradients=False), want)
    verdict.compare("train", run(chunk_kda, x), want).settle()


@on_every_backend
@pytest.mark.parametrize("seed", range(100, 106))
def test_a_sequence_may_be_cut_anywhere_and_continued_by_either_function(backend, seed):
    x = random_case(backend, seed, packed=False).build(backend)
    chance, tokens = random.Random(seed), x["q"].shape[1]
    cuts = sorted(chance.randint(0, tokens) for _ in range(3))
    state, outputs = x["initial_state"], []
    for start, end in zip([0, *cuts], [*cuts, tokens], strict=True):
        part = x | {name: x[name][:, start:end] for name in PER_TOKEN} | {"initial_state": state}
        got = run(chance.choice([chunk_kda, fused_recurrent_kda]), part, gradients=False)
        state = got["state"]
        outputs.append(got["o"])
    got = {"o": torch.cat(outputs, 1), "state": state}
    Verdict(limits(backend.dtype)).compare(f"cut at {cuts}", got, exact(x, gradients=False)).settle()


@on_every_backend
@pytest.mark.parametrize("seed", range(200, 204))
def test_the_forward_pass_repeats_bit_for_bit(backend, seed):
    x = random_case(backend, seed).build(backend)
    for function in (chunk_kda, fused_recurrent_kda):
        first, second = (run(function, x, gradients=False) for _ in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
