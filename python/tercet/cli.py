"""The `tercet` command. Each subcommand imports its own code, so that `--help` does not wait for PyTorch."""

import argparse
import dataclasses
import io
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tercet import __version__, _rl_arguments, bench, native
from tercet.bench import model_arguments
from tercet.simulate import arguments as simulate_arguments
from tercet.train import arguments as train_arguments


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if list(argv[:2]) == ["sandbox", "up"]:
        arguments = argparse.Namespace(run=lambda _: _sandbox_up(argv[2:]))
    elif argv and argv[0] in ("sandbox", "agent"):  # its own parser must see every argument, `--help` and `--` too
        arguments = argparse.Namespace(run=lambda _: native.forward(f"tercet-{argv[0]}", argv[1:]))
    else:
        arguments = _parser().parse_args(argv, argparse.Namespace(argv=argv, is_fresh="torch" not in sys.modules))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a sample may hold characters that the locale lacks
    try:
        status: int = arguments.run(arguments)
    except KeyboardInterrupt:
        print("\ntercet: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as `head` does. Without this, the flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (OSError, ValueError, FloatingPointError, ImportError) as error:
        print(f"tercet: error: {error}", file=sys.stderr)
        return 1
    return status


def _sandbox_up(words: Sequence[str]) -> int:
    from tercet._up import command

    return command.run(words)


def _train(arguments: argparse.Namespace) -> int:
    from tercet.train import command

    return command.run("train", arguments)


def _finetune(arguments: argparse.Namespace) -> int:
    from tercet.train import command

    return command.run("finetune", arguments)


def _generate(arguments: argparse.Namespace) -> int:
    from tercet.train import sampling

    how = sampling.Sampling(arguments.max_tokens, arguments.temperature, arguments.seed)
    as_chat = sampling.Chat(arguments.chat, arguments.system, arguments.tools)
    sampling.run(arguments.dir, arguments.prompt, how, arguments.device, as_chat)
    return 0


def _bench_kda(arguments: argparse.Namespace) -> int:
    from tercet.bench import kda

    return kda.run(arguments.device, arguments.only, arguments.impl, arguments.heads, arguments.tokens, arguments.chart)


def _bench_ep(arguments: argparse.Namespace) -> int:
    from tercet.bench import ep

    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ep.Options)}
    return ep.run(ep.Options(**options), arguments.argv)


def _bench_fleet(arguments: argparse.Namespace) -> int:
    from tercet.bench import sandbox_fleet

    return sandbox_fleet.run(arguments.etcd, arguments.s3, arguments.sandboxes, arguments.json)


def _bench_agent(arguments: argparse.Namespace) -> int:
    from tercet.bench import agent

    return agent.run(
        arguments.only,
        arguments.steps,
        arguments.rounds,
        arguments.memories,
        arguments.embedder,
        arguments.peers,
        arguments.json,
    )


def _bench_sandbox(arguments: argparse.Namespace) -> int:
    from tercet.bench import sandbox

    return sandbox.run(
        arguments.only,
        arguments.repeats,
        arguments.accelerator,
        arguments.running,
        arguments.paused,
        arguments.json,
        live=arguments.live,
        rounds=arguments.rounds,
        cycles=arguments.cycles,
    )


def _doctor(_: argparse.Namespace) -> int:
    from tercet import doctor

    return doctor.run()


def _parser() -> argparse.ArgumentParser:
    # Without abbreviations, a new flag cannot break a command line that works today.
    parser = argparse.ArgumentParser(
        prog="tercet",
        description="Train models on Tercet's kernels, and run its sandboxes and agents.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tercet {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    positive, seed = _number(int, 1, 2**31 - 1), _number(int, 0, 2**63 - 1)

    train = _command(commands, "train", "train a small hybrid model on text", _train)
    train.add_argument(
        "--data",
        type=_path,
        metavar="PATH",
        help='a text file, a JSONL file with a "text" field, or a folder of them '
        "(default: the source of Python's standard library)",
    )
    train.add_argument(
        "--model", metavar="NAME", help="tiny, small, 1b, kimi-linear, k3, or a JSON file of a configuration's fields"
    )
    tokens = train.add_mutually_exclusive_group()
    tokens.add_argument(
        "--vocab-size",
        type=_number(int, 256, 2**22),
        metavar="N",
        help="train a BPE tokenizer of this size on the data; 256 is the bytes; default: the model's",
    )
    tokens.add_argument("--tokenizer", type=_path, metavar="FILE", help="use this tokenizer.json instead")
    _add_training_flags(train, "windows of text", "tokens in a window; default: 128")

    finetune = _command(commands, "finetune", "teach a trained model to chat and call tools", _finetune)
    finetune.add_argument("base", nargs="?", type=_path, metavar="DIR", help="the folder of the model to start from")
    finetune.add_argument(
        "--data", type=_path, metavar="PATH", help='a JSONL file with OpenAI\'s "messages", or a folder of them'
    )
    _add_training_flags(finetune, "conversations", "the most tokens in a conversation; default: 8192")
    train_arguments.add_to(commands, train, finetune)

    generate = _command(commands, "generate", "continue or answer a prompt with a trained model", _generate)
    generate.add_argument("dir", type=_path, metavar="DIR", help="the folder of a run")
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--max-tokens", type=positive, default=300, metavar="N", help="default: %(default)s")
    generate.add_argument(
        "--temperature", type=_number(float, 0, 100), default=0.7, metavar="T", help="0 is greedy; default: %(default)s"
    )
    generate.add_argument("--seed", type=seed, metavar="N", help="default: a new sample each time")
    generate.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="answer the prompt; default: if the model is fine-tuned"
    )
    generate.add_argument("--system", metavar="TEXT", help="a system message before the prompt")
    generate.add_argument("--tools", type=_path, metavar="FILE", help="a JSON list of tools to offer, as OpenAI's")

    benchmarks = commands.add_parser("bench", help="time a part beside its peers", allow_abbrev=False)
    parts = benchmarks.add_subparsers(required=True, metavar="PART")
    kda = _command(parts, "kda", "time Kimi Delta Attention: ours, each installed peer, and the floor", _bench_kda)
    kda.add_argument("--only", nargs="+", choices=bench.KDA_ROWS, default=bench.KDA_ROWS, help="default: all rows")
    kda.add_argument("--impl", nargs="+", choices=bench.KDA_IMPLEMENTATIONS, help="default: all that are installed")
    kda.add_argument("--heads", type=positive, metavar="N", help="default: 96 on a GPU, 8 on the CPU")
    kda.add_argument("--tokens", type=positive, metavar="N", help="default: 8,192 on a GPU, 2,048 on the CPU")
    kda.add_argument("--chart", type=_path, metavar="FILE", help="also draw the times, as .png, .svg or .pdf")

    ep = _command(parts, "ep", "chart a layer of experts against imbalance, with and without balancing", _bench_ep)
    ep.add_argument(
        "--shapes", nargs="+", choices=bench.EP_SHAPES, help="default: moonep and k3 on a GPU, small on the CPU"
    )
    ep.add_argument(
        "--ranks",
        type=_number(int, 2, 256),
        metavar="N",
        help="real processes; default: 8 virtual ranks on one GPU, or a process for each core, from 2 to 8",
    )
    ep.add_argument("--tokens", type=positive, metavar="N", help="on each rank; default: 8,192")
    ep.add_argument("--repeats", type=positive, default=20, metavar="N", help="default: %(default)s")
    ep.add_argument("--seed", type=seed, default=1234, metavar="N", help="of the routing; default: %(default)s")
    ep.add_argument("--chart", type=_path, default="runs/bench-ep.png", metavar="FILE", help="default: %(default)s")

    boxes = _command(parts, "sandbox", "time sandboxes through the HTTP API, beside plain QEMU", _bench_sandbox)
    boxes.add_argument(
        "--only",
        nargs="+",
        choices=bench.SANDBOX_ROWS,
        default=bench.SANDBOX_ROWS[:4],
        help="default: all but density, crowd and churn",
    )
    boxes.add_argument(
        "--repeats", type=positive, default=200, metavar="N", help="slow rows take fewer; default: %(default)s"
    )
    boxes.add_argument("--accelerator", choices=("auto", "kvm", "tcg"), default="auto", help="default: KVM if it works")
    boxes.add_argument("--running", type=positive, default=200, metavar="N", help="for density; default: %(default)s")
    boxes.add_argument("--paused", type=positive, default=1000, metavar="N", help="for density; default: %(default)s")
    boxes.add_argument("--live", type=positive, default=2000, metavar="N", help="for crowd; default: %(default)s")
    boxes.add_argument("--rounds", type=positive, default=2, metavar="N", help="of waking; default: %(default)s")
    boxes.add_argument("--cycles", type=positive, default=20_000, metavar="N", help="for churn; default: %(default)s")
    boxes.add_argument("--json", action="store_true", help="print the figures and every sample as JSON")

    fleet = _command(parts, "fleet", "count what each operation on a sandbox asks of etcd and S3", _bench_fleet)
    fleet.add_argument("--etcd", required=True, metavar="URL", help="with a path that no fleet in use has")
    fleet.add_argument("--s3", required=True, metavar="URL", help="likewise; the template `base` stays there")
    fleet.add_argument("--sandboxes", type=positive, default=50, metavar="N", help="default: %(default)s")
    fleet.add_argument("--json", action="store_true", help="print the figures as JSON")

    agents = _command(parts, "agent", "time the agent's steps beside LangGraph and DBOS, and its memory", _bench_agent)
    agents.add_argument(
        "--only", nargs="+", choices=bench.AGENT_ROWS, default=bench.AGENT_ROWS, help="default: all rows"
    )
    agents.add_argument(
        "--steps", type=positive, default=10_000, metavar="N", help="of the long run; default: %(default)s"
    )
    agents.add_argument("--rounds", type=positive, default=5, metavar="N", help="default: %(default)s")
    agents.add_argument(
        "--memories", type=positive, default=100_000, metavar="N", help="footprint takes a tenth; default: %(default)s"
    )
    agents.add_argument(
        "--embedder", type=_path, metavar="DIR", help="an embedding model's folder, for recall and footprint"
    )
    agents.add_argument(
        "--peers", type=_path, metavar="PYTHON", help="a Python that has LangGraph and DBOS; default: this one"
    )
    agents.add_argument("--json", action="store_true", help="print the figures as JSON")

    model_arguments.add_command(parts)
    _rl_arguments.add_commands(commands, parts)
    simulate_arguments.add_command(commands)
    commands.add_parser("sandbox", help="run and serve microVM sandboxes")
    commands.add_parser("agent", help="run agents that keep working off the cloud")
    _command(commands, "doctor", "say which path each part takes on this machine, and why", _doctor)

    for command in (train, finetune, generate, kda, ep):
        command.add_argument(
            "--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if the kernels run on it"
        )
    return parser


def _add_training_flags(parser: argparse.ArgumentParser, examples: str, context: str) -> None:
    """None has a default here, so that a resumed run can tell which were given."""
    for flag, purpose in {
        "--steps": "default: 500",
        "--batch-size": f"{examples} in a step, over all ranks; default: 8",
        "--context": context,
        "--micro-batch-size": f"the most {examples} that a rank holds at once; default: all of its share",
        "--ranks": "share the batch and the experts among N processes; default: 1",
        "--expert-ranks": "share each copy of the experts among N of the ranks; default: all",
        "--save-every": "steps between checkpoints; default: about a minute's",
    }.items():
        parser.add_argument(flag, type=_number(int, 1, 2**31 - 1), metavar="N", help=purpose)
    parser.add_argument("--seed", type=_number(int, 0, 2**63 - 1), metavar="N", help="default: 0")
    parser.add_argument(
        "--learning-rate", type=_number(float, 1e-12, 1), metavar="RATE", help="at its peak; default: by the width"
    )
    parser.add_argument("--precision", choices=("auto", "bf16", "fp32"), help="default: bf16 on a GPU, fp32 on the CPU")
    parser.add_argument(
        "--recompute", action=argparse.BooleanOptionalAction, help="save memory by running each layer twice"
    )
    parser.add_argument("--out", type=_path, metavar="DIR", help="default: a new folder under runs/")
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --out (default: runs/latest), if it holds one"
    )


def _command(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]",
    name: str,
    purpose: str,
    run: Callable[[argparse.Namespace], int],
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(run=run)
    return parser


def _number(kind: type[int] | type[float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun} from {least} to {most}, not {text!r}")
        return value

    return parse


def _path(text: str) -> Path:
    if not text:  # an unset shell variable must not mean the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser fails on a file named "~draft")
