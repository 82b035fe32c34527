"""Builds a wheel, and uses it from an environment that knows nothing of the checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tercet import __version__
from tercet.ep import _native as ep_native
from tercet.kda import _native

ROOT = Path(__file__).parents[3]
TOOLS = Path(sys.executable).parent

USE_THE_KERNELS = """
import sys, torch, tercet.kda, tercet.kda.reference
assert tercet.kda.__file__.startswith(sys.prefix), tercet.kda.__file__
torch.manual_seed(0)
q, k, v, g = torch.randn(4, 1, 100, 2, 16)
call = (q.requires_grad_(), k / 8, v, -g.abs() / 8, torch.rand(1, 100, 2))
got, want = (f(*call)[0].float() for f in (tercet.kda.chunk_kda, tercet.kda.reference.recurrent_kda))
torch.testing.assert_close(got, want)
torch.testing.assert_close(*(torch.autograd.grad(o.sum(), q) for o in (got, want)))
import tercet.ep
assert tercet.ep.plan([[4, 0], [4, 0]]).load.tolist() == [[4, 0], [4, 0]]
"""


def call(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    environment["PATH"] = f"{TOOLS}{os.pathsep}{environment['PATH']}"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed_libraries(library):
    return set(re.findall(r"\(NEEDED\).*\[(lib\w[\w+]*)", call("readelf", "--dynamic", library, cwd="/")))


def borrow_packages(site):
    """Links in every installed package but ours, which saves downloading PyTorch again."""
    for folder in (Path(entry) for entry in sys.path if entry.endswith("-packages")):
        for package in folder.glob("*"):
            is_wanted = "tercet" not in package.name and package.suffix != ".pth" and package.name != "__pycache__"
            if is_wanted and not (site / package.name).exists():
                (site / package.name).symlink_to(package)


@pytest.mark.parametrize("library", [_native.LIBRARY_PATH, ep_native.LIBRARY_PATH])
def test_the_library_needs_only_the_system_runtime(library):
    runtime = {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
    assert {"libc"} <= needed_libraries(library) <= runtime
    unresolved = call("nm", "--dynamic", "--undefined-only", "--demangle", library, cwd="/")
    assert not re.findall(r" (?:tercet::|hwy::|_*cuda|cu[A-Z]).*", unresolved)


def test_a_wheel_works_outside_the_checkout(tmp_path):
    pytest.importorskip("scikit_build_core", reason="building a wheel needs scikit-build-core")
    # From a source archive, to show that it is complete. Without CUDA, which ./test has just spent minutes on.
    build_archive = f"from scikit_build_core.build import build_sdist; build_sdist({str(tmp_path)!r})"
    call(sys.executable, "-c", build_archive, cwd=ROOT)
    (archive,) = tmp_path.glob("*.tar.gz")
    pip_wheel = (sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-cache-dir")
    call(*pip_wheel, archive, cwd=tmp_path, TERCET_CUDA="OFF")
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.startswith(f"tercet-{__version__}-py3-none-linux_")
    with zipfile.ZipFile(wheel) as contents:
        top_level = {name.split("/")[0] for name in contents.namelist()}
    assert top_level == {"tercet", f"tercet-{__version__}.dist-info", "tercet_fla.pth", "_tercet_fla_hook.py"}

    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    borrow_packages(site)
    python = prefix / "bin" / "python"
    call(python, "-m", "pip", "install", "--no-index", "--report", "report.json", wheel, cwd=tmp_path)
    installed = json.loads((tmp_path / "report.json").read_text())["install"]
    assert [package["metadata"]["name"] for package in installed] == ["tercet"]
    # Only a lower bound on torch, and no word on triton or FLA: pip has no cause to replace any of them.
    requirements = installed[0]["metadata"]["requires_dist"]
    assert [r for r in requirements if re.match("torch|triton|fla", r)] == ["torch>=2.7"]

    call(python, "-c", USE_THE_KERNELS, cwd=tmp_path)
    assert str(site) in call(prefix / "bin" / "tercet", "doctor", cwd=tmp_path)
    assert "TercetFlaFinder" in call(python, "-c", "import sys; print(sys.meta_path)", cwd=tmp_path)

    example = ("-S", ROOT / "examples" / "cpp", "-B", "example", f"-DCMAKE_PREFIX_PATH={site / 'tercet'}")
    call("cmake", *example, "-G", "Ninja", cwd=tmp_path)
    call("cmake", "--build", "example", cwd=tmp_path)
    call(tmp_path / "example" / "recall", cwd=tmp_path)
