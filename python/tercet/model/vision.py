"""Images as tokens, after MoonViT: a transformer over an image's patches at its own size, then 2 x 2 of them merged."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from tercet.model.config import IMAGE_CHANNELS, IMAGE_MERGE, VisionConfig

_ROTARY_BASE = 10_000


class VisionLayer(nn.Module):
    def __init__(self, config: VisionConfig, epsilon: float) -> None:
        super().__init__()
        self.heads = config.heads
        self.attention_norm = nn.RMSNorm(config.width, eps=epsilon)
        self.qkv = nn.Linear(config.width, 3 * config.heads * config.head_size, bias=False)
        self.output = nn.Linear(config.heads * config.head_size, config.width, bias=False)
        self.feed_forward_norm = nn.RMSNorm(config.width, eps=epsilon)
        self.up = nn.Linear(config.width, config.feed_forward_width, bias=False)
        self.down = nn.Linear(config.feed_forward_width, config.width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        o = functional.scaled_dot_product_attention(_rotate(q, angles), _rotate(k, angles), v)
        x = x + self.output(o.transpose(1, 2).flatten(2))
        y: Tensor = x + self.down(functional.gelu(self.up(self.feed_forward_norm(x)), approximate="tanh"))
        return y


class VisionEncoder(nn.Module):
    def __init__(self, config: VisionConfig, model_width: int, epsilon: float) -> None:
        super().__init__()
        self.config = config
        merged_width = config.width * IMAGE_MERGE**2
        self.patch = nn.Linear(IMAGE_CHANNELS * config.patch_size**2, config.width, bias=False)
        self.positions = nn.Parameter(torch.randn(config.position_grid, config.position_grid, config.width))
        self.layers = nn.ModuleList(VisionLayer(config, epsilon) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=epsilon)
        self.merge = nn.Linear(merged_width, merged_width, bias=False)
        self.output = nn.Linear(merged_width, model_width, bias=False)
        self.output_norm = nn.RMSNorm(model_width, eps=epsilon)

    def forward(self, images: Sequence[Tensor] | Tensor) -> Tensor:
        """The tokens of one image after another, each in reading order: [tokens, model width]."""
        by_size: dict[torch.Size, list[int]] = {}
        for index, image in enumerate(images):
            if image.ndim != 3 or len(image) != IMAGE_CHANNELS or not image.is_floating_point():
                raise ValueError(f"an image must be floats [3, height, width], not {image.dtype} {list(image.shape)}")
            self.config.tokens_for(*image.shape[1:])
            by_size.setdefault(image.shape, []).append(index)
        encoded: dict[int, Tensor] = {}
        for indices in by_size.values():
            batch = torch.stack([images[index].to(self.positions) for index in indices])
            encoded.update(zip(indices, self._encode(batch), strict=True))
        return torch.cat([encoded[index] for index in range(len(images))])

    def _encode(self, images: Tensor) -> Tensor:
        size = self.config.patch_size
        patches = images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3)
        rows, columns = patches.shape[1:3]
        table = functional.interpolate(self.positions.permute(2, 0, 1)[None], (rows, columns), mode="bilinear")
        x = (self.patch(patches) + table.permute(0, 2, 3, 1).to(images.dtype)).flatten(1, 2)
        angles = _rotary_angles(rows, columns, self.config.head_size, x.device)
        for layer in self.layers:
            x = layer(x, angles)
        squares = self.norm(x).unflatten(1, (rows // IMAGE_MERGE, IMAGE_MERGE, columns // IMAGE_MERGE, IMAGE_MERGE))
        merged = squares.transpose(2, 3).flatten(3).flatten(1, 2)
        tokens: Tensor = self.output_norm(self.output(functional.gelu(self.merge(merged))).to(images.dtype))
        return tokens


def _rotary_angles(rows: int, columns: int, head_size: int, device: torch.device) -> Tensor:
    """[patches, head_size / 2]: pairs of channels turn with the patch's column and with its row, alternately."""
    frequencies = _ROTARY_BASE ** (torch.arange(0, head_size, 4, device=device) / -head_size)
    patch = torch.arange(rows * columns, device=device)
    return (torch.stack([patch % columns, patch // columns], dim=-1)[:, None] * frequencies[:, None]).flatten(1)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)
