"""A worker's place, which the next worker of its agent takes over, and what the launcher tells it each round."""

import dataclasses
import json
import os
import signal
import socket

from tercet.train.processes import Process, on_parents_death, own_agent

_VARIABLE = "TERCET_ELASTIC_ORDER"


@dataclasses.dataclass(frozen=True)
class Order:
    rank: int
    size: int
    port: int  # for the first rank's store
    threads: int | None
    place: int  # the node's for as long as it lives, and the lowest that was free
    out: str
    is_restart: bool  # of a run that an earlier round began
    becomes_latest: bool
    stop: int  # a signal that the run has had, so that this round is only to save it; or 0
    launcher: tuple[int, int]  # a Process

    def export(self) -> None:
        os.environ[_VARIABLE] = json.dumps(dataclasses.asdict(self))

    @classmethod
    def inherited(cls) -> "Order | None":
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None


@dataclasses.dataclass(frozen=True)
class Seat:
    host: str
    node: int
    local_rank: int
    agent: Process
    order: Order | None  # None under the user's own torchrun
    replicate_every: int

    @property
    def launcher(self) -> Process | None:
        return Process(*self.order.launcher) if self.order else None

    @property
    def preferred_gpu(self) -> int:
        return self.order.place if self.order else self.local_rank


def take_seat(order: Order | None, replicate_every: int) -> Seat:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # That store keeps the last round's addresses, and a node that joins never learns where it is.
        raise ValueError(
            "--elastic needs a new store in each round: start torchrun with --rdzv-backend c10d, "
            "and with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 in its environment"
        )
    on_parents_death(signal.SIGKILL)
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"  # tercet.ep's keys have it, and each agent counts for itself
    if order and order.threads:
        os.environ["OMP_NUM_THREADS"] = str(order.threads)
    node, local_rank = int(os.environ["GROUP_RANK"]), int(os.environ["LOCAL_RANK"])
    return Seat(socket.gethostname(), node, local_rank, own_agent(), order, replicate_every)
