"""The command line of `tercet sandbox up`."""

import argparse
import importlib.util
import json
import logging
import os
import shlex
import signal
from collections.abc import Sequence

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Its own arguments, and those for `serve`."""
    parser = argparse.ArgumentParser(
        "tercet sandbox up",
        description="Start and supervise a member of a fleet on each node of a Ray cluster.",
        epilog="Other flags go to `tercet sandbox serve`. In any of them, {node} stands for the node's address.",
        allow_abbrev=False,
    )
    parser.add_argument("--ray", action="store_true", required=True, help="place the members with Ray")
    parser.add_argument("--etcd", required=True, metavar="URL", help="the fleet's etcd")
    parser.add_argument("--s3", required=True, metavar="URL", help="the fleet's bucket")
    parser.add_argument("--state", required=True, metavar="DIR", help="a folder on each node's own disk")
    parser.add_argument("--port", type=int, default=3000, help="on each node's address (3000)")
    parser.add_argument("--address", default="auto", help="the cluster's (RAY_ADDRESS, or the one on this machine)")
    parser.add_argument("--resource", default="", metavar="NAME", help="take only nodes that have this Ray resource")
    parser.add_argument("--program", default="tercet-sandbox", metavar="PATH", help="on the nodes, if not in PATH")
    parser.add_argument("--json", action="store_true", help="print the variables as JSON")
    arguments, rest = parser.parse_known_args(words)
    if not 0 < arguments.port < 1 << 16:
        parser.error("--port must be from 1 to 65535")
    if not arguments.state.startswith("/"):
        parser.error("--state must be an absolute path, since each node has a working folder of its own")
    return arguments, rest


def serve_command(arguments: argparse.Namespace, rest: Sequence[str], host: str) -> list[str]:
    address = f"[{host}]:{arguments.port}" if ":" in host else f"{host}:{arguments.port}"
    given = {word.partition("=")[0] for word in rest}
    command = [arguments.program, "serve", "--json", "--etcd", arguments.etcd, "--s3", arguments.s3]
    command += ["--state", arguments.state, *rest]
    command += [word for flag in ("--listen", "--advertise") if flag not in given for word in (flag, address)]
    return [word.replace("{node}", host) for word in command]


def run(words: Sequence[str]) -> int:
    arguments, rest = parse(words)
    if importlib.util.find_spec("ray") is None:
        raise ImportError("`sandbox up --ray` needs Ray: pip install the version that the cluster runs")
    import ray

    from tercet._up.supervisor import Supervisor

    def announce(variables: dict[str, str]) -> None:
        names = "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"
        exports = "\n".join(f"export {name}={shlex.quote(variables[name])}" for name in names)
        print(json.dumps(variables) if arguments.json else exports, flush=True)

    def stop(_number: int, _frame: object) -> None:
        supervisor.stopping = True
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    try:
        ray.init(arguments.address, log_to_driver=False, logging_level=logging.ERROR)
    except (RuntimeError, ray.exceptions.RayError) as error:  # another version of Ray or Python, or no token
        raise ConnectionError(f"cannot join the Ray cluster: {error}") from error
    # As an actor's arguments, since Ray's dashboard would show them in a runtime environment.
    credentials = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "ETCDCTL_"))}
    supervisor = Supervisor(lambda host: serve_command(arguments, rest, host), credentials, arguments.resource)
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup it goes on
            signal.signal(number, stop)
    return 0 if supervisor.run(announce) else 1
