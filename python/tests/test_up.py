"""The parts of `tercet sandbox up` that need no Ray. sandbox/tests/e2e/test_ray.py runs the whole."""

import inspect
import os
import time

import pytest

from tercet import cli
from tercet._up import command, guard
from tercet._up.keeper import Keeper

REQUIRED = ["--ray", "--etcd", "E", "--s3", "S", "--state", "/data/{node}"]


def await_report(keeper, fact):
    lines = []
    deadline = time.monotonic() + 120
    while True:
        report = keeper.report()
        lines += report["lines"]
        if fact in report:
            return report[fact], lines
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_other_flags_go_to_each_server():
    arguments, rest = command.parse([*REQUIRED, "--memory", "256", "--listen=0.0.0.0:3000", "--tls-key", "{node}.key"])
    assert " ".join(command.serve_command(arguments, rest, "fd00::7")) == (
        "tercet-sandbox serve --json --etcd E --s3 S --state /data/fd00::7 --memory 256 --listen=0.0.0.0:3000 "
        "--tls-key fd00::7.key --advertise [fd00::7]:3000"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [(REQUIRED[1:], "--ray"), ([*REQUIRED, "--state", "here"], "absolute"), ([*REQUIRED, "--port", "0"], "65535")],
)
def test_a_wrong_command_line_is_refused(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["sandbox", "up", *words])
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_server_is_apart_from_its_keeper_and_is_asked_once_to_stop():
    script = """trap 'echo saving >&2; left=3' TERM; echo "{\\"E2B_API_KEY\\": \\"$GIVEN\\", \\"pid\\": $$}"
        while [ "${left:-1}" -gt 0 ]; do sleep 0.02; left=${left:+$((left - 1))}; done"""
    keeper = Keeper(inspect.getsource(guard))
    keeper.start(["sh", "-c", script], {"GIVEN": "key"})
    variables, _ = await_report(keeper, "variables")
    assert variables["E2B_API_KEY"] == "key"
    assert os.getsid(variables["pid"]) != os.getsid(0)
    early = keeper.stop()["lines"] + keeper.stop()["lines"]
    ending, lines = await_report(keeper, "ending")
    assert (ending, (early + lines).count("saving")) == ("", 1)


def test_a_failure_is_reported_with_its_cause():
    keeper = Keeper(inspect.getsource(guard))
    assert "not installed" in keeper.start(["no-such-program"], {})["ending"]
    early = keeper.start(["sh", "-c", """echo '{"error": "no bucket"}'; exit 1"""], {})["lines"]
    ending, lines = await_report(keeper, "ending")
    assert ending == "exit status 1"
    assert "no bucket" in early + lines
