"""The choice between our kernel and FLA's, with a stand-in for FLA that shows what reached it."""

import sys
import types
import warnings

import pytest
import torch

from tercet import drop_in, kda
from tercet.kda import _native


def stand_in(q, k, v, g, beta, output_final_state=False, transpose_state_layout=False, **kwargs):
    """Its options are named as in FLA 0.5.0, and ordered unlike ours."""
    return "FLA ran", kwargs


both_functions = pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])


@pytest.fixture
def install(monkeypatch):
    for variable in ("TERCET_FLA", "TERCET_FLA_LOG", "FLA_DISABLE_BACKEND_DISPATCH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(drop_in, "_warned", set())

    def install(version="0.5.0", name="chunk_kda"):
        fla = types.SimpleNamespace(__version__=version, **{name: stand_in})
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "fla", fla)
            drop_in.install(fla, name)
        return getattr(fla, name)

    return install


def inputs(tokens=5, dtype=torch.float32):
    q, k, g = torch.rand(3, 1, tokens, 2, 8, dtype=dtype)
    return q, k, torch.rand(1, tokens, 2, 4, dtype=dtype), -g, torch.rand(1, tokens, 2, dtype=dtype)


def test_positional_arguments_mean_what_the_installed_fla_means(install, recwarn, capsys):
    x = inputs()
    expected = kda.chunk_kda(*x, output_final_state=True, state_v_first=True)
    torch.testing.assert_close(install()(*x, True, True), expected, rtol=0, atol=0)
    assert not recwarn.list
    assert capsys.readouterr().err == ""


def test_each_reason_warns_once_and_each_choice_is_logged(install, monkeypatch, capsys):
    monkeypatch.setenv("TERCET_FLA_LOG", "1")
    chunk_kda = install()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (5, 9, 130):
            assert chunk_kda(*inputs(tokens), cp_context="ring") == ("FLA ran", {"cp_context": "ring"})
            assert chunk_kda(*inputs(tokens, torch.float16))[0] == "FLA ran"
            # Not an UnsupportedError: we think this call wrong, but FLA runs it.
            assert chunk_kda(*inputs(tokens), cu_seqlens=torch.tensor([0, tokens - 1]))[0] == "FLA ran"
            assert isinstance(chunk_kda(*inputs(tokens))[0], torch.Tensor)
    assert len(caught) == 3
    for warning, cause in zip(caught, ("cp_context", "float16", "cu_seqlens"), strict=True):
        assert cause in str(warning.message)
    log = capsys.readouterr().err.splitlines()
    assert [line.split(" -> ")[1].split(":")[0] for line in log] == ["FLA", "FLA", "FLA", "Tercet"] * 3
    assert log[3] == "tercet: chunk_kda(q=[1, 5, 2, 8] torch.float32 cpu) -> Tercet"


@pytest.mark.filterwarnings("error")
def test_a_fallback_does_not_fail_a_program_that_forbids_warnings(install, capsys):
    assert install()(*inputs(), cp_context="ring")[0] == "FLA ran"
    assert "cp_context" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
def test_the_switch_works_after_import(install, monkeypatch, capsys):
    chunk_kda = install()
    monkeypatch.setenv("TERCET_FLA", "0")
    assert chunk_kda(*inputs())[0] == "FLA ran"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("version", ["0.4.2", "0.7.0", "0.50.1"])
def test_an_unknown_fla_keeps_its_kernels(install, version):
    with pytest.warns(RuntimeWarning, match=f"fla-core {version} is not one of the supported"):
        assert install(version)(*inputs())[0] == "FLA ran"


def test_a_library_that_does_not_load_leaves_calls_to_fla(install, monkeypatch):
    def missing():
        raise ImportError("not built")

    monkeypatch.setattr(_native, "library", missing)
    with pytest.warns(RuntimeWarning, match=r"do not load \(not built\)"):
        assert install()(*inputs())[0] == "FLA ran"


def test_a_failure_of_our_kernel_is_not_hidden(install, monkeypatch):
    def out_of_memory(**_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(kda, "chunk_kda", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        install()(*inputs())


def test_decoding_records_no_graph_as_in_fla(install):
    x = [tensor.requires_grad_() for tensor in inputs()]
    direct = kda.fused_recurrent_kda(*x, output_final_state=True)
    replaced = install(name="fused_recurrent_kda")(*x, output_final_state=True)
    torch.testing.assert_close(replaced, direct, rtol=0, atol=0)
    assert [result.requires_grad for result in (*replaced, *direct)] == [False, False, True, True]
    assert install()(*x)[0].requires_grad


def call_with(changes, dtype=torch.float32):
    return dict(zip(("q", "k", "v", "g", "beta"), inputs(dtype=dtype), strict=True)) | changes


def packed(*boundaries):
    return dict.fromkeys(("cu_seqlens", "cu_seqlens_cpu"), torch.tensor(boundaries))


@both_functions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["supported", "unsupported"])
@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("initial_state", {"initial_state": torch.ones(1, 2, 16, 16)}),
        ("initial_state", {"initial_state": torch.ones(1, 1, 8, 4)}),
        ("initial_state", {"initial_state": torch.ones(1, 2, 8, 4), **packed(0, 2, 5)}),
        ("cu_seqlens_cpu", packed(0, 4, 3, 5)),
        ("cu_seqlens_cpu", packed(0, 6)),
        ("cu_seqlens_cpu", packed(-1, 5)),
        ("cu_seqlens", {"cu_seqlens": torch.tensor([0, 6])}),
        ("q", {"q": torch.ones(1, 4, 2, 8)}),
        ("v", {"v": torch.ones(1, 5, 3, 4)}),
        ("g", {"g": torch.ones(1, 5, 2)}),
        ("beta", {"beta": torch.ones(1, 5, 1)}),
        ("A_log", {"use_gate_in_kernel": True, "A_log": torch.ones(1)}),
        ("dt_bias", {"use_gate_in_kernel": True, "dt_bias": torch.ones(2)}),
    ],
)
def test_a_call_that_fla_would_misread_is_an_error(install, name, dtype, argument, changes):
    with pytest.raises(ValueError, match=rf"^{argument} "):
        install(name=name)(**call_with(changes, dtype))


@both_functions
@pytest.mark.parametrize(
    "changes",
    [
        packed(0, 4),
        packed(1, 3, 3, 5),
        {"v": torch.ones(1, 4, 2, 4), **packed(0, 4)},
        {"initial_state": torch.ones(3, 2, 8, 4)},
        {"initial_state": torch.ones(1, 64)},
        {"g": torch.ones(1, 5, 16)},
        {"use_gate_in_kernel": True, "A_log": torch.ones(3)},
        {"cp_context": "ring", **packed(0, 10)},
    ],
)
def test_a_call_that_fla_can_make_sense_of_reaches_it(install, name, changes):
    if "cp_context" in changes and name != "chunk_kda":
        changes = {"ssm_state_indices": torch.zeros(1), "initial_state": torch.ones(9, 9)}
    with pytest.warns(RuntimeWarning, match="leaves"):
        assert install(name=name)(**call_with(changes))[0] == "FLA ran"


def test_a_wrong_host_copy_alone_fails_only_where_fla_reads_it(install):
    call = call_with({"cu_seqlens": torch.tensor([0, 5]), "cu_seqlens_cpu": torch.tensor([0, 9])})
    with pytest.raises(ValueError, match=r"^cu_seqlens_cpu "):
        install()(**call)
    with pytest.warns(RuntimeWarning, match="cu_seqlens_cpu"):
        assert install(name="fused_recurrent_kda")(**call)[0] == "FLA ran"
