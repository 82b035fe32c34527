"""The Debian package, installed into a folder of the test's own."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, ROOT, Server

UNIT = "lib/systemd/system/tercet-sandbox.service"
SETTINGS = "etc/default/tercet-sandbox"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    need("dpkg-shlibdeps")
    quick = {**os.environ, "DPKG_DEB_COMPRESSOR_TYPE": "gzip", "DPKG_DEB_COMPRESSOR_LEVEL": "1"}
    return Path(run(ROOT / "scripts/build-deb", tmp_path_factory.mktemp("deb"), PROGRAM, env=quick).stdout.strip())


def test_it_depends_on_all_that_set_up_installs(package):
    part = re.search(r"^sandbox\(\) \{(.*?)^\}", (ROOT / "scripts/system-packages").read_text(), re.S | re.M)[1]
    wanted = {name for name in re.findall(r"\S+:([\w.+-]+)", part) if not name.endswith("-dev")}
    fields = run("dpkg-deb", "--field", package, "Depends", "Recommends").stdout
    assert "skopeo" in wanted
    assert wanted | {"libc6"} <= set(re.findall(r"[\w.+-]+", fields))


def test_the_unit_is_sound_and_its_command_serves(package, tmp_path):
    need("systemd-analyze")
    run("dpkg-deb", "--extract", package, tmp_path)
    unit = (tmp_path / UNIT).read_text().replace("/usr/bin/", f"{tmp_path}/usr/bin/")
    (tmp_path / UNIT).write_text(unit)
    verdict = run("systemd-analyze", "verify", "--man=no", tmp_path / UNIT)
    assert "tercet" not in verdict.stdout + verdict.stderr

    program, *words = re.search(r"^ExecStart=(.*)", unit, re.M)[1].split()
    assert words == ["serve", "--state", "/var/lib/tercet-sandbox", "$TERCET_SERVE_FLAGS"]
    (setting,) = shlex.split((tmp_path / SETTINGS).read_text(), comments=True)
    flag, address = setting.removeprefix("TERCET_SERVE_FLAGS=").split()
    assert (flag, address) == ("--listen", "127.0.0.1:3000")
    server = Server(tmp_path / "state", program=program).start()
    try:
        assert server.request("GET", "/v2/sandboxes") == (200, [])
    finally:
        server.close()


def test_neither_an_upgrade_nor_a_purge_deletes_state(package, tmp_path):
    (tmp_path / "var/lib/dpkg").mkdir(parents=True)
    dpkg = [
        "dpkg",
        f"--root={tmp_path}",
        f"--log={tmp_path}/log",
        "--force-depends,not-root,script-chrootless,bad-path",
    ]
    run(*dpkg, "--install", package)
    assert (tmp_path / SETTINGS).stat().st_mode & 0o777 == 0o600
    (tmp_path / SETTINGS).write_text("edited")
    key = tmp_path / "var/lib/tercet-sandbox/api-key"
    key.parent.mkdir()
    key.write_text("kept")

    run(*dpkg, "--install", package)
    run(*dpkg, "--remove", "tercet-sandbox")
    assert not (tmp_path / "usr/bin/tercet-sandbox").exists()
    assert (tmp_path / SETTINGS).read_text() == "edited"
    assert "are kept" in run(*dpkg, "--purge", "tercet-sandbox").stdout
    assert key.read_text() == "kept"


@pytest.mark.long
def test_lintian_finds_no_fault(package):
    need("lintian")
    run("lintian", "--fail-on", "error,warning", package)
