"""transformers' whole Kimi Linear model, unchanged. It looks up its two KDA functions in FLA as it is imported."""

import pytest
import torch
from test_real_fla import DEVICES, PROGRAMS, choices, relative_error


@pytest.mark.parametrize(("device", "limit"), DEVICES)
def test_kimi_linear_runs_on_our_kernels_and_matches_its_own_fallback(environment, newest_fla, tmp_path, device, limit):
    file = tmp_path / "results.pt"
    log = environment.run(PROGRAMS / "call_kimi_linear.py", device, file, path=newest_fla, TERCET_FLA_LOG="1").stderr
    # Three KDA layers, in a training pass, two pieces of prefill and two steps. The fallback's run adds no line.
    assert choices(log) == [("chunk_kda", "Tercet")] * 3 * 3 + [("fused_recurrent_kda", "Tercet")] * 3 * 2
    ours, fallback = torch.load(file)
    for name, expected in fallback.items():
        assert relative_error(ours[name], expected) < (2 * limit if name == "gradients" else limit), name
