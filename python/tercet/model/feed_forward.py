"""The feed-forward that every token takes, and the routed experts beside it."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from tercet.ep import MoE
from tercet.model import balancing
from tercet.model.config import Config


class FeedForward(nn.Module):
    """SwiGLU, or SiTU-GLU, which puts a soft cap on each of its factors."""

    def __init__(self, config: Config, inner_width: int | None = None) -> None:
        super().__init__()
        inner_width = inner_width or config.feed_forward_width
        self.activation = config.activation
        self.gate = nn.Linear(config.width, inner_width, bias=False)
        self.up = nn.Linear(config.width, inner_width, bias=False)
        self.output = nn.Linear(inner_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.gate(x), self.up(x)
        if self.activation == "swiglu":
            y: Tensor = self.output(functional.silu(a) * b)
        else:
            y = self.output(torch.tanh(a * (1 / 4)) * a.sigmoid() * torch.tanh(b * (1 / 25))) * (4 * 25)
        return y


class RoutedExperts(MoE):
    """Stable LatentMoE: route on the whole width, project down, mix the experts, normalise, and project up.

    Its own parameters are the experts, which a group's ranks share out. Every rank has all of its children.
    """

    router: nn.Linear
    bias: Tensor | None

    def __init__(self, config: Config, group: dist.ProcessGroup | None, max_tokens: int | None) -> None:
        latent_width = config.expert_latent_width
        super().__init__(
            latent_width or config.width,
            config.expert_width,
            config.experts,
            config.experts_per_token,
            max_tokens,
            group=group,
            num_ep_ranks=1 if group is None else None,
            activation=config.activation,
            router=not latent_width,
        )
        self.top_k, self.route_scale, self.is_latent = config.experts_per_token, config.route_scale, latent_width > 0
        if self.is_latent:
            self.router = nn.Linear(config.width, config.experts, bias=False)
            self.to_latent = nn.Linear(config.width, latent_width, bias=False)
            self.latent_norm = nn.RMSNorm(latent_width, eps=config.norm_epsilon)
            self.from_latent = nn.Linear(latent_width, config.width, bias=False)
        self.register_buffer("bias", torch.zeros(config.experts) if config.quantile_balancing else None)
        self.tally = balancing.Tally(config.experts, config.experts_per_token)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The bias has a say in which experts a token gets, but none in their weights. It works in float32."""
        with torch.autocast(x.device.type, enabled=False):
            logits = functional.linear(x.float(), self.router.weight.float())
        scores = logits.detach().sigmoid()
        ids = (logits.detach() if self.bias is None else scores + self.bias).topk(self.top_k).indices
        if self.training and torch.is_grad_enabled():
            self.tally.add(scores, self.bias, ids)
        return ids, functional.logsigmoid(logits.gather(-1, ids)).softmax(-1) * self.route_scale

    def forward(self, x: Tensor, expert_ids: Tensor | None = None, route_weights: Tensor | None = None) -> Tensor:
        if expert_ids is None and route_weights is None:
            expert_ids, route_weights = self.route(x)
        if not self.is_latent:
            return super().forward(x, expert_ids, route_weights)
        mixed = super().forward(self.to_latent(x), expert_ids, route_weights)
        y: Tensor = self.from_latent(self.latent_norm(mixed.to(x.dtype)))
        return y
