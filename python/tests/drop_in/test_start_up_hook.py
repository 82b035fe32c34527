"""The .pth file and the import hook, in real processes, against a stand-in for FLA that imports at once."""

import pytest

CALL = "from fla.ops.kda.chunk import chunk_kda; print(chunk_kda())"
LIST_MODULES = "import sys; print(*sys.modules)"


@pytest.fixture
def stand_in(tmp_path):
    (tmp_path / "fla/ops/kda").mkdir(parents=True)
    (tmp_path / "fla/ops/kda/chunk.py").write_text("def chunk_kda(): return 'FLA ran'")
    return tmp_path


def test_start_up_imports_nothing(fresh_environment):
    with_hook = fresh_environment.run("-c", LIST_MODULES)
    (fresh_environment.site_packages / "tercet_fla.pth").unlink()
    without = fresh_environment.run("-c", LIST_MODULES)
    assert with_hook.stdout == without.stdout
    assert with_hook.stderr == ""


def test_fla_imports_when_only_the_pth_file_is_left(fresh_environment, stand_in):
    for name in ("_tercet_fla_hook.py", "borrowed.pth"):
        (fresh_environment.site_packages / name).unlink()
    result = fresh_environment.run("-c", CALL, path=stand_in)
    assert (result.stdout, result.stderr) == ("FLA ran\n", "")


@pytest.mark.parametrize("setting", ["TERCET_FLA=0", "TERCET_FLA=Off", "FLA_DISABLE_BACKEND_DISPATCH=1"])
def test_when_turned_off_nothing_of_ours_is_imported(environment, stand_in, setting):
    variable, value = setting.split("=")
    result = environment.run("-c", f"{CALL}; {LIST_MODULES}", path=stand_in, **{variable: value})
    assert result.stdout.startswith("FLA ran\n")
    assert not {"tercet", "torch"} & set(result.stdout.split())
    assert result.stderr == ""


def test_another_hook_that_searches_again_does_not_loop(environment, stand_in):
    (stand_in / "tercet").mkdir()
    (stand_in / "tercet/__init__.py").touch()
    (stand_in / "tercet/drop_in.py").write_text("def install(module, name): print('installing', name)")
    other_hook = """if True:
        import sys
        class Other:
            def find_spec(*args):
                return next(filter(None, (f.find_spec(*args) for f in sys.meta_path if f is not Other)), None)
        sys.meta_path.insert(1, Other)
    """
    assert environment.run("-c", f"{other_hook}\n{CALL}", path=stand_in).stdout == "installing chunk_kda\nFLA ran\n"


def test_a_broken_tercet_does_not_break_fla(environment, stand_in):
    (stand_in / "tercet.py").write_text("raise OSError('damaged')")
    loader = "import fla.ops.kda.chunk as m; print(type(m.__loader__).__name__, m.__spec__.loader is m.__loader__)"
    result = environment.run("-c", f"{CALL}; {loader}", path=stand_in)
    assert result.stdout == "FLA ran\nSourceFileLoader True\n"
    assert result.stderr == "tercet: fla.ops.kda.chunk keeps FLA's kernels: OSError('damaged')\n"
