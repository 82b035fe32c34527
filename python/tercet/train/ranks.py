"""What training on several ranks adds. Each takes part of the batch and some of the experts, and has all else."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tercet.ep import MoE
from tercet.model import LanguageModel

Value = TypeVar("Value")


class Ranks:
    """The default process group if `is_joined`, and otherwise this process alone."""

    def __init__(self, *, is_joined: bool = False) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share_of(self, batch: Tensor) -> Tensor:
        return batch.tensor_split(self.size)[self.rank]

    def from_first(self, make: Callable[[], Value]) -> Value | None:
        """What `make` returns on the first rank. If it raises there, the others get None."""
        box: list[Value | None] = [None]
        try:
            if self.is_first:
                box[0] = make()
        finally:
            if self.size > 1:
                dist.broadcast_object_list(box)
        return box[0]

    def any(self, *numbers: int) -> list[int]:
        """Each number's largest value among the ranks."""
        values = torch.tensor(numbers, dtype=torch.int64)
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def finish_gradients(self, model: LanguageModel, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Sums the gradients that every rank has a share of. Returns the whole loss and the whole gradient's norm."""
        spread = {id(parameter) for _, parameter in _expert_parameters(model)}
        with_gradients = [(id(p) in spread, p.grad) for p in model.parameters() if p.grad is not None]
        common = [gradient for is_spread, gradient in with_gradients if not is_spread]
        own = [gradient for is_spread, gradient in with_gradients if is_spread and gradient.numel()]
        squares = torch.nn.utils.get_total_norm(own).to(loss.device) ** 2
        loss = loss.detach()
        if self.size > 1:
            parts = [loss, squares, *common]
            sums = torch.cat([part.flatten() for part in parts])
            dist.all_reduce(sums)
            for part, total in zip(parts, sums.split([part.numel() for part in parts]), strict=True):
                part.copy_(total.view_as(part))
        return loss, (squares + torch.nn.utils.get_total_norm(common) ** 2).sqrt()

    def whole(self, model: LanguageModel) -> LanguageModel:
        """The model with all of its experts. Collective."""
        if self.size == 1:
            return model
        state = {name: x.detach() for name, x in model.state_dict(keep_vars=True).items()}
        for name, parameter in _expert_parameters(model):
            shares: list[Tensor] = [torch.empty(0)] * self.size
            dist.all_gather_object(shares, parameter.detach().cpu())
            state[name] = torch.cat(shares).to(parameter.device)
        with torch.device("meta"):
            whole = LanguageModel(model.config)
        whole.load_state_dict(state, assign=True)
        return whole


def _expert_parameters(model: LanguageModel) -> list[tuple[str, nn.Parameter]]:
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, MoE)]
    return [pair for name, layer in layers for pair in layer.named_parameters(name, recurse=False)]
