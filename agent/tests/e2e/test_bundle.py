"""`bundle`. Bundles are run in a root that has only BusyBox: no C library, compiler, cache or route out."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from real_parts import build_meter, llama_server, model_file
from scripted_model import call, say

ENTER_ROOT = """
ip link set lo up && mount -t proc proc "$0/proc" && mount -t tmpfs dev "$0/dev" &&
for device in null urandom; do touch "$0/dev/$device" && mount --bind /dev/$device "$0/dev/$device"; done &&
exec env -i PATH=/bin "$(command -v chroot)" "$0" /bin/sh -ec "$1"
"""


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    yield tmp_path / "site"
    shutil.rmtree(tmp_path)  # bundles are large


@pytest.fixture
def meter(tmp_path):
    return build_meter(tmp_path / "installed")


@pytest.fixture
def clean_root(tmp_path):
    """clean_root(archive, script) unpacks a bundle there, and returns what the script prints inside it."""
    busybox = shutil.which("busybox")
    if not busybox or subprocess.run(["ldd", busybox], capture_output=True, check=False).returncode == 0:
        pytest.skip("a static BusyBox (busybox-static) is not installed")
    unshare = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"] + ["--map-root-user"] * (
        os.geteuid() != 0
    )
    if subprocess.run([*unshare, "--mount-proc", "true"], capture_output=True, check=False).returncode:
        pytest.skip("this machine does not allow new namespaces")
    root = tmp_path / "root"
    for folder in "bin", "dev", "proc", "new place":
        (root / folder).mkdir(parents=True)
    shutil.copy(busybox, root / "bin")
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        if applet != "busybox":
            (root / "bin" / applet).symlink_to("busybox")

    def run(archive, script):
        archive.rename(root / archive.name)
        script = f"tar -xf /{archive.name} -C '/new place'; cd '/new place'/*; sha256sum -cs SHA256SUMS; {script}"
        done = subprocess.run(
            [*unshare, "sh", "-c", ENTER_ROOT, root, script], capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def write_config(site, text, url="http://127.0.0.1:9/v1"):
    (site / "agent.toml").write_text(f'[model]\nurl = "{url}"\n{text}')
    return site / "agent.toml"


def mcp(command):
    return f"\n[[mcp]]\ncommand = {json.dumps(command, default=str)}\n"


def unpack(archive):
    subprocess.run(["tar", "-xf", archive, "-C", archive.parent], check=True)
    archive.unlink()
    folder = archive.with_name(archive.name.split(".")[0])
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)
    return folder


def test_a_real_model_embedder_and_tool_run_in_a_clean_root(agent, site, meter, clean_root):
    agent("init", site, "--model", model_file(), "--embedder", model_file("embedder"), "--server", llama_server())
    with (site / "agent.toml").open("a") as config:
        config.write(mcp([meter]) + "[memory]\nrecall = 0\ntools = false\n")
    (site / "notes").mkdir()
    (site / "notes/valve.txt").write_text("The café's shut-off valve is behind the boiler.", "utf-16")
    (site / "notes/lunch.txt").write_text("Lunch is at noon.")
    made = agent("bundle", site / "agent.toml", site.parent / "plant.tar", "--include", site / "notes")
    assert "must supply" not in made.stdout

    printed = clean_root(
        site.parent / "plant.tar",
        """
        test -z "$(ip route)" && test ! -e /lib && test ! -e /usr
        bin/tercet-agent remember --config agent.toml notes >/dev/null
        bin/tercet-agent recall --config agent.toml -k 1 'where do I turn off the water?'
        ln -s "$PWD/bin/tercet-agent" /bin && config=$PWD/agent.toml && cd /
        LLAMA_ARG_THREADS=1 tercet-agent run "$config" 'What does the water meter read?'
        """,
    )
    assert "café's shut-off valve" in printed
    assert "Lunch" not in printed
    assert "4821" in printed.replace(",", "")


def test_paths_are_rewritten_and_a_bundle_can_make_a_bundle(agent, model, site, meter):
    (site / "tools").mkdir()
    (site / "tools/odd\\ name\n.ini").write_text("setting")
    (site / "secret.txt").write_text("not named, so not packed")
    arguments = [f"--settings={site}/tools/odd\\ name\n.ini", "/var/plant-data"]
    config = write_config(
        site, f'[[mcp]]\nfolder = "tools"\ncommand = "{meter}"\nargs = {json.dumps(arguments)}', model.url
    )
    made = agent("bundle", config, site.parent / "first.tar")
    assert "must supply the path /var/plant-data" in made.stdout
    assert f"must supply a model at {model.url.removesuffix('/v1')}" in made.stdout
    shutil.rmtree(meter.parent)
    shutil.rmtree(site)

    first = unpack(site.parent / "first.tar")
    assert (first / "tools/odd\\ name\n.ini").read_text() == "setting"
    assert not (first / "secret.txt").exists()
    assert str(site.parent) not in (first / "agent.toml").read_text()
    subprocess.run([first / "bin/tercet-agent", "bundle", first / "agent.toml", site.parent / "second.tar"], check=True)
    shutil.rmtree(first)

    second = unpack(site.parent / "second.tar")
    model.script([call("read_meter"), say("done")])
    subprocess.run([second / "bin/tercet-agent", "run", second / "agent.toml", "read it"], check=True)
    assert model.requests[-1]["messages"][-1]["content"] == "4821 litres"
    assert (second / "state").is_dir()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (mcp([sys.executable, "server.py"]), "needs an installation of python"),
        (mcp(["./server.py"]), "--on-target python3"),
        (mcp("cd tools && ./server"), "--on-target sh"),
        (mcp(["no-such-server"]), "no-such-server, which is not installed"),
        (mcp(["./agent.toml"]), "neither a script nor a program"),
        (mcp(["true"]) + 'folder = "/usr"', "runs in /usr"),
        ('command = ["true", "--model", "absent.gguf"]', "absent.gguf: there is no such file"),
        ('command = ["true", "-hf", "maker/model"]', "cannot work across an air gap"),
    ],
)
def test_refuses_what_would_not_run_on_the_other_side(agent, site, text, complaint):
    (site / "server.py").write_text("#!/usr/bin/env -S python3 -u\n")
    assert complaint in agent("bundle", write_config(site, text), site.parent / "out.tar", status=1).stderr
    assert list(site.parent.iterdir()) == [site]


def test_refuses_a_missing_library_and_a_wrong_archive(agent, site, meter):
    config = write_config(site, mcp([meter]))
    meter.with_name("libmeter.so").unlink()
    assert "not installed: libmeter.so" in agent("bundle", config, site / "out.tar", status=1).stderr
    assert "must end in .tar" in agent("bundle", config, site / "out.zip", status=1).stderr
    assert "--include takes" in agent("bundle", config, site / "out.tar", "--include", meter, status=1).stderr
    (site / "out.tar").write_text("mine")
    assert "exists already" in agent("bundle", config, site / "out.tar", status=1).stderr


def test_leaves_an_interpreter_to_the_other_machine_when_told(agent, site):
    (site / "server.py").write_text("print()")
    for part in 1, 2:
        (site.parent / f"big-0000{part}-of-00002.gguf").write_text("weights")
    config = write_config(site, 'command = ["serve", "../big-00001-of-00002.gguf"]' + mcp("python3 server.py"))
    agent("bundle", config, site / "out.tar", "--on-target", "python3", "--on-target", "serve", "--include", site)
    packed = unpack(site / "out.tar")
    assert (packed / "server.py").exists()
    assert len(list((packed / "models").iterdir())) == 2
    assert "the program python3" in (packed / "BUNDLE.txt").read_text()
    assert config.read_text().endswith('"python3 server.py"\n')
