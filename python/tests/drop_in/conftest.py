import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import tercet

SOURCE = Path(__file__).parents[2]


def fla_folders():
    if folders := os.environ.get("TERCET_TEST_FLA"):
        return [Path(folder).resolve() for folder in folders.split(os.pathsep)]
    return sorted((SOURCE.parent / "build" / "peers").glob("fla-*"))


def pytest_generate_tests(metafunc):
    for name, chosen in (("fla_folder", fla_folders()), ("newest_fla", fla_folders()[-1:])):
        if name in metafunc.fixturenames:
            no_fla = pytest.mark.skip(reason="no FLA in build/peers/ or TERCET_TEST_FLA; ./test installs it")
            folders = [pytest.param(folder, id=folder.name) for folder in chosen]
            metafunc.parametrize(name, folders or [pytest.param(None, marks=no_fla)], scope="module")


class Environment:
    """A virtual environment with the hook's two files where pip puts them, which borrows this one's packages."""

    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root = root
        self.site_packages = next(root.glob("lib/python*/site-packages"))
        for name in ("_tercet_fla_hook.py", "tercet_fla.pth"):
            shutil.copy(SOURCE / name, self.site_packages)
        borrowed = [str(Path(tercet.__file__).parents[1]), *(path for path in sys.path if path.endswith("-packages"))]
        (self.site_packages / "borrowed.pth").write_text("\n".join(borrowed))

    def run(self, *arguments, path=None, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TERCET_FLA", "FLA_", "PYTHONPATH"))}
        result = subprocess.run(
            [self.root / "bin" / "python", *arguments],
            env=inherited | {"PYTHONPATH": str(path or "")} | variables,
            cwd=self.root,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("environment"))


@pytest.fixture
def fresh_environment(tmp_path):
    return Environment(tmp_path / "environment")
