"""Unchanged programs against real FLA releases, each in its own process."""

import re
from pathlib import Path

import pytest
import torch

from tercet import kda

PROGRAMS = Path(__file__).parent / "programs"
# The limit is for whole layers: on a GPU they run in bfloat16, whose rounding step is 4e-3.
DEVICES = [pytest.param("cpu", 1e-4), pytest.param("cuda", 2e-2, marks=pytest.mark.gpu)]


def choices(log):
    return re.findall(r"^tercet: (\w+)\(.*\) -> (Tercet|FLA)", log, re.MULTILINE)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize(("device", "limit"), DEVICES)
def test_functions_run_our_kernels_by_every_path(environment, fla_folder, tmp_path, device, limit):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v, g = torch.randn(4, 1, 20, 2, 64, device=device, dtype=dtype)
    x = (q, k, v, -g.float().abs() / 8, torch.rand(1, 20, 2, device=device, dtype=dtype))
    state = torch.randn(1, 2, 64, 64, device=device)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    torch.save((x, options), tmp_path / "inputs.pt")
    log = environment.run(
        *(PROGRAMS / "call_functions.py", tmp_path / "inputs.pt", tmp_path / "results.pt"),
        path=fla_folder,
        TERCET_FLA_LOG="1",
    ).stderr
    results = torch.load(tmp_path / "results.pt")

    chunk, decode = ("chunk_kda", "Tercet"), ("fused_recurrent_kda", "Tercet")
    assert choices(log) == [decode, chunk, chunk, decode, chunk, chunk, chunk, *[("fused_recurrent_kda", "FLA")] * 2]
    assert not results["kernels loaded by import"]
    leaves = [tensor.clone().requires_grad_() for tensor in x]
    ours = {
        ("prefill", "transformers prefill", "compiled directly"): kda.chunk_kda(*x, **options),
        ("decode", "transformers decode"): kda.fused_recurrent_kda(*x, **options),
        ("gradients", "compiled gradients"): torch.autograd.grad(kda.chunk_kda(*leaves, **options)[0].sum(), leaves),
    }
    for names, expected in ours.items():
        for name in names:  # equal to the bit, which another implementation would not be
            assert all(torch.equal(a, b) for a, b in zip(results[name], expected, strict=True)), name

    assert len(results["warnings"]) == 1
    assert "beta" in results["warnings"][0]
    for theirs, expected in zip(results["fallback"], results["decode"], strict=True):
        assert relative_error(theirs, expected) < limit


@pytest.mark.parametrize(("device", "limit"), DEVICES)
def test_the_layer_trains_and_decodes_on_our_kernels(environment, fla_folder, tmp_path, device, limit):
    file = tmp_path / "results.pt"
    log = environment.run(PROGRAMS / "call_layer.py", device, file, path=fla_folder, TERCET_FLA_LOG="1").stderr
    results = torch.load(file)
    assert choices(log) == [("chunk_kda", "Tercet")] * 2 + [("fused_recurrent_kda", "Tercet")] * 2
    output, gradients = results["expected"]
    assert relative_error(results["trained"][0], output) < limit
    assert relative_error(results["trained"][1], gradients) < limit
    assert relative_error(results["prefilled"], output[:, :96]) < limit
    assert relative_error(results["decoded"], output[:, 96:]) < limit


def test_doctor_sees_the_drop_in(environment, fla_folder):
    printed = environment.run("-m", "tercet", "doctor", path=fla_folder).stdout
    assert re.search(r"FLA drop-in +on for fla-core 0\.[56]\.", printed)
