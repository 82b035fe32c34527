"""A task, as read from its folder."""

import dataclasses
from typing import Literal, NamedTuple


class File(NamedTuple):
    path: str
    """Relative, with forward slashes."""
    data: bytes | None
    """None for an empty folder."""
    mode: int = 0o644


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """All that decides a task's state before the first turn. Tasks with equal machines are prepared once."""

    image: str = "base"
    user: str | None = None
    workdir: str = "/workspace"
    shell: str = "/bin/bash"
    network: Literal["none", "setup", "always"] = "setup"
    files: tuple[File, ...] = dataclasses.field(default=(), repr=False)
    setup: str | None = None
    setup_timeout: float = 600
    read_only: bool = False

    @property
    def needs_network(self) -> bool:
        return self.network == "always" or (self.network == "setup" and self.setup is not None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """Made by `load_tasks`. Only `name`, `instruction` and `kind` are public."""

    name: str
    instruction: str
    kind: str = ""
    machine: Machine = dataclasses.field(default=Machine(), repr=False)
    answer: str | None = dataclasses.field(default=None, repr=False)
    check: str | None = dataclasses.field(default=None, repr=False)
    tests: tuple[File, ...] = dataclasses.field(default=(), repr=False)
    solution: str | None = dataclasses.field(default=None, repr=False)
    judge_paths: tuple[str, ...] | None = None
    max_turns: int = 16
    command_timeout: float = 60
    check_timeout: float = 600
    output_limit: int = 8192
