"""A token dispatcher for torchtitan that balances the ranks. See docs/ep-trainers.md."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tercet.ep import _checks, _plan
from tercet.ep._connect import transport_choice
from tercet.ep._differentiable import Borrow, Combine, Dispatch
from tercet.ep._engine import Engine
from tercet.ep._engines import LayerShape, find_engine
from tercet.ep._geometry import real_number, whole_number
from tercet.ep._group import Group
from tercet.ep._plan import MoonEPCommPlan

try:
    import torch_remat
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe.token_dispatcher import BaseEPTokenDispatcher, LocalTokenDispatcher
except ImportError as error:
    raise ImportError(f"tercet.ep.torchtitan is written for torchtitan 0.4: {error}") from error

__all__ = ["TokenDispatcher"]


class _Metadata(NamedTuple):
    engine: Engine
    plan: MoonEPCommPlan
    borrowed_rows: Tensor
    weights: Tensor


class TokenDispatcher(BaseEPTokenDispatcher):  # type: ignore[misc]
    """`dispatch` gives torchtitan the rows of this rank's own experts. `combine` computes those of its copies."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):  # type: ignore[misc]
        num_max_tokens_per_rank: int | None = None
        tolerance: float = 0.0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._max_tokens = whole_number("num_max_tokens_per_rank", config.num_max_tokens_per_rank)
        self._tolerance = real_number("tolerance", config.tolerance)
        self._owners: list[Any] = []  # in a list, or the owner would become a child
        self._engines: dict[torch.dtype, Engine] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_engines": {}}

    @torch.compiler.disable
    def dispatch(self, x: Tensor, scores: Tensor, ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, object]:
        if self.ep_mesh is None or self.ep_mesh.size() == 1:
            return LocalTokenDispatcher.dispatch(self, x, scores, ids, counts)  # type: ignore[no-any-return]
        torch_remat.recompute_needs_tensor(x, scores, ids)
        engine = self._engine_for(x)
        window = engine.channel.window
        with engine.lock, engine.channel.admitting():
            _checks.tensor("x", x, ("tokens", window.row.width), None, window.row.device)
            _checks.token_count(window, len(x), "num_max_tokens_per_rank", self._max_tokens)
            for name, given in (("the scores", scores), ("the expert ids", ids)):
                _checks.tensor(name, given, (len(x), self.top_k), None, x.device)
        plan = _plan.blank_plan(window, len(x))
        rows, weights = Dispatch.apply(engine, plan, ids.int(), x, scores.float())
        ends = plan._segment_ends[: window.geometry.homed]
        own, borrowed = rows.tensor_split([int(ends[-1])])
        return own, ends.diff(prepend=ends.new_zeros(1)), _Metadata(engine, plan, borrowed, weights)

    @torch.compiler.disable
    def combine(self, own_outputs: Tensor, metadata: object, x: Tensor) -> Tensor:
        if not isinstance(metadata, _Metadata):
            return LocalTokenDispatcher.combine(self, own_outputs, metadata, x)  # type: ignore[no-any-return]
        torch_remat.recompute_needs_tensor(own_outputs)
        outputs = torch.cat([own_outputs, self._through_copies(metadata)])
        weighted = (outputs * metadata.weights[:, None]).to(x.dtype)
        result: Tensor = Combine.apply(metadata.engine, metadata.plan, weighted)
        return result

    def _through_copies(self, metadata: _Metadata) -> Tensor:
        """What the owner does with its own rows."""
        (owner,), (engine, plan, rows, _) = self._owners, metadata
        homed = engine.channel.geometry.homed
        if any(linear._forward_hooks or linear._forward_pre_hooks for linear in (owner.w13, owner.w2)):
            message = "tercet.ep.torchtitan computes copied experts without the hooks that w13 or w2 has"
            warnings.warn(message, stacklevel=1)
        experts = [linear.weight.flatten(1, -2).to(rows.dtype) for linear in (owner.w13, owner.w2)]
        with engine.lock, engine.channel.admitting():
            for name, own, pool in zip(("w13.weight", "w2.weight"), experts, engine.pools, strict=True):
                _checks.tensor(name, own, pool.shape[1:], None, pool.device)
        gate_up, down = (copies.bfloat16().mT for copies in Borrow.apply(engine, plan, *experts))
        ends = plan._segment_ends[homed : homed + len(down)] - plan._segment_ends[homed - 1]
        projected = torch._grouped_mm(rows.bfloat16(), gate_up, offs=ends).unflatten(1, (2, -1))
        outputs = torch._grouped_mm(owner.activation_fn(projected, offsets=ends), down, offs=ends).type_as(rows)
        return outputs if owner.output_postprocess is None else owner.output_postprocess(outputs)

    def _engine_for(self, x: Tensor) -> Engine:
        if x.dtype not in self._engines:
            group, (width, inner) = Group(self.ep_mesh.get_group(), None, None), self._expert_sizes()
            sizes = (width, inner, self.num_experts, self.top_k, self._max_tokens)
            shape = LayerShape(*sizes, self._tolerance, transport_choice(None))
            group.agree("the dispatcher's first call", **dataclasses.asdict(shape), dtype=x.dtype)
            self._engines[x.dtype] = find_engine(group, shape, _checks.row_format(width, x.dtype, x.device))
        return self._engines[x.dtype]

    def _expert_sizes(self) -> tuple[int, int]:
        if not self._owners:
            raise ValueError("this dispatcher copies experts, so it must be the token_dispatcher of a RoutedExperts")
        (owner,) = self._owners
        for name in ("w13", "w2"):
            kind = type(getattr(owner, name))
            if (kind.forward, kind._grouped_mm) != (GroupedLinear.forward, GroupedLinear._grouped_mm):
                raise TypeError(
                    f"copies are multiplied as a plain GroupedLinear would, but {name} is a {kind.__name__}"
                )
        return owner.w2.out_features, owner.w2.in_features


def _note_owner(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """torchtitan tells a dispatcher nothing of the experts, and balancing must copy them."""
    if name == "token_dispatcher" and isinstance(child, TokenDispatcher):
        child._owners = [parent]


register_module_module_registration_hook(_note_owner)
