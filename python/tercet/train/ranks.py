"""What training on several ranks adds. Each takes part of the batch and some of the experts, and has all else."""

import contextlib
import datetime
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tercet.ep import MoE
from tercet.model import LanguageModel

Value = TypeVar("Value")

_BUCKET_ELEMENTS = 1 << 25
_PATIENCE = datetime.timedelta(days=30)  # with a rank that tokenizes or writes; torchrun notices one that dies


class NothingLeftToDo(Exception):
    """Ends a rank other than the first, which does the rest, or says what went wrong."""


class Ranks:
    """The default process group if `is_joined`, and otherwise this process alone.

    Each `expert_ranks` neighbours share out one copy of the experts. A group that is None is this process alone."""

    def __init__(
        self,
        *,
        is_joined: bool = False,
        expert_ranks: int | None = None,
        meeting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """`meeting` is entered around the collectives that all ranks reach at about the same time."""
        self.meeting = meeting
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)
        self.expert_ranks = expert_ranks or self.size
        self.world = dist.group.WORLD if self.size > 1 else None
        self.patient_world = _as_group(dist.new_group(backend="gloo", timeout=_PATIENCE)) if self.size > 1 else None
        grid = torch.arange(self.size).view(-1, self.expert_ranks)
        self.expert_group, self._same_experts = self._own_row(grid), self._own_row(grid.T)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def from_first(self, make: Callable[[], Value]) -> Value:
        """What `make` returns on the first rank. If it raises there, the others end."""
        box: list[tuple[Value] | None] = [None]
        try:
            if self.is_first:
                box[0] = (make(),)
        finally:
            if self.size > 1:
                dist.broadcast_object_list(box, src=0, group=self.patient_world)
        if box[0] is None:
            raise NothingLeftToDo
        return box[0][0]

    def to_first(self, value: Value) -> list[Value]:
        """Every rank's `value` on the first, and nothing of use on the others."""
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.is_first else None, 0, self.patient_world)
        return values

    def everyone(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            with self.meeting():
                dist.all_gather_object(values, value, self.patient_world)
        return values

    def wait(self) -> None:
        """For however long. The experts' own time limit is short, so slow work is followed by this."""
        if self.size > 1:
            dist.barrier(self.patient_world)

    def any(self, *numbers: int) -> list[int]:
        """Each number's largest value among the ranks."""
        values = torch.tensor(numbers, dtype=torch.int64)
        if self.size > 1:
            with self.meeting():
                dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def sum(self, *numbers: float) -> list[float]:
        values = torch.tensor(numbers, dtype=torch.float64)
        with self.meeting():
            _sum_over(self.world, [values])
        return values.tolist()

    def finish_gradients(self, model: LanguageModel, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Sums each gradient among the ranks that hold its parameter. Returns the whole loss and gradient's norm."""
        spread = {id(parameter) for parameter in expert_parameters(model).values()}
        with_gradients = [(id(p) in spread, p.grad) for p in model.parameters() if p.grad is not None]
        common = [gradient for is_spread, gradient in with_gradients if not is_spread]
        own = [gradient for is_spread, gradient in with_gradients if is_spread and gradient.numel()]
        with self.meeting():
            _sum_over(self._same_experts, own)
            squares = torch.nn.utils.get_total_norm(own).to(loss.device) ** 2 * (self.expert_ranks / self.size)
            _sum_over(self.world, [loss, squares, *common])
            if self.size > 1 and loss.is_cuda:  # NCCL only queues the sums, and the meeting lasts until they are done
                torch.cuda.synchronize(loss.device)
        return loss, (squares + torch.nn.utils.get_total_norm(common) ** 2).sqrt()

    def whole(self, model: LanguageModel) -> LanguageModel:
        """On the first rank, the model with all of its experts: on the CPU if they had to be gathered. Collective."""
        if self.expert_group is None or self.rank >= self.expert_ranks:
            return model
        gathered = {}
        for name, parameter in expert_parameters(model).items():
            shares = [torch.empty(0)] * self.expert_ranks
            dist.gather_object(parameter.detach().cpu(), shares if self.is_first else None, 0, self.expert_group)
            gathered[name] = torch.cat(shares)
        if not self.is_first:
            return model
        common = {name: x.detach().cpu() for name, x in model.state_dict().items() if name not in gathered}
        with torch.device("meta"):
            whole = LanguageModel(model.config)
        whole.load_state_dict(common | gathered, assign=True)
        return whole

    def _own_row(self, grid: Tensor) -> dist.ProcessGroup | None:
        if grid.shape[1] == 1:
            return None
        return self.world if len(grid) == 1 else _as_group(dist.new_subgroups_by_enumeration(grid.tolist())[0])


def _as_group(group: object) -> dist.ProcessGroup:
    assert isinstance(group, dist.ProcessGroup)  # PyTorch gives a number to a rank that is not a member
    return group


def expert_parameters(model: LanguageModel) -> dict[str, nn.Parameter]:
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, MoE)]
    return {key: value for name, layer in layers for key, value in layer.named_parameters(name, recurse=False)}


def _sum_over(group: dist.ProcessGroup | None, tensors: Sequence[Tensor]) -> None:
    """In place. Small tensors travel together, and never so many that their copy costs much memory."""
    if group is None:
        return
    bucket: list[Tensor] = []
    for tensor in tensors:
        bucket.append(tensor)
        sizes = [part.numel() for part in bucket]
        if sum(sizes) >= _BUCKET_ELEMENTS or tensor is tensors[-1]:
            sums = torch.cat([part.flatten() for part in bucket])
            dist.all_reduce(sums, group=group)
            for part, total in zip(bucket, sums.split(sizes), strict=True):
                part.copy_(total.view_as(part))
            bucket.clear()
