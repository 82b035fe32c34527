"""`tercet bench model`: a whole model's training step on each kind of attention, and a very long prompt."""

import contextlib
import copy
import dataclasses
import functools
import gc
import importlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tercet import machine
from tercet.bench import measure
from tercet.model import Cache, Config, LanguageModel, count_parameters, preset
from tercet.model.delta_attention import DeltaAttention

Result = TypeVar("Result")

_WARM_UP_STEPS, _TIMED_STEPS = 2, 5
_MOST_TOKENS_KEPT = 16_384  # a longer step recomputes its layers, whichever attention they have
_LOSS_PIECE = 8192  # tokens whose logits exist at one time
_DECODED = 160  # more than MLA's path for short pieces takes, so the check compares its two paths


@dataclasses.dataclass(frozen=True)
class Sizes:
    train_preset: str
    train_tokens: Sequence[int]
    implementations: Sequence[str]
    long_preset: str
    long_tokens: int
    piece: int
    error_limit: float


_GPU = Sizes("1b", (8192, 65_536), ("ours", "fla", "full"), "small", 1 << 20, 32_768, 3e-2)
_CPU = Sizes("tiny", (1024, 8192), ("ours", "full"), "tiny", 16_384, 1024, 1e-4)


def run(
    device_choice: str,
    rows: Sequence[str],
    implementations: Sequence[str] | None,
    preset_name: str | None,
    tokens: Sequence[int] | None,
) -> int:
    """Returns 1 if any measurement or check failed."""
    device, obstacle = machine.choose_device(device_choice)
    torch.set_num_threads(machine.usable_threads())
    sizes = _GPU if device.type == "cuda" else _CPU
    train_config, long_config = (preset(preset_name or name) for name in (sizes.train_preset, sizes.long_preset))
    precision = "bfloat16 over float32 weights" if device.type == "cuda" else "float32"
    print(f"{machine.device_name(device)}; PyTorch {torch.__version__}; {precision}; random weights and tokens")
    if obstacle:
        print(f"Not on the GPU: {obstacle}")
    passed = []
    if "train" in rows:
        print(f"\nA training step on one sequence, with AdamW: the median of {_TIMED_STEPS}.")
        print(f"Past {_MOST_TOKENS_KEPT:,} tokens, layers are recomputed in the backward pass.")
        print(f"{'tokens':>10}{'':>8}{'parameters':>16}{'tokens/s':>12}{'peak MiB':>12}{'first loss':>12}")
        for length in tokens or sizes.train_tokens:
            for name in implementations or sizes.implementations:
                print(f"{length:>10,}{name:>8}", end="", flush=True)
                passed.append(_attempt(functools.partial(_train, train_config, name, length, device)))
    if "long" in rows:
        for length in tokens or [sizes.long_tokens]:
            passed.append(_attempt(functools.partial(_prefill_and_decode, long_config, length, sizes, device)))
    return int(not all(passed))


def _attempt(measurement: Callable[[], bool]) -> bool:
    """A peer that is missing or broken, or a size that does not fit, costs only its own line."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return measurement()
    except Exception as error:
        print(f"  failed: {type(error).__name__}: {str(error).strip()[:300]}")
        return False


def _train(config: Config, implementation: str, length: int, device: torch.device) -> bool:
    if implementation == "full":
        config = dataclasses.replace(config, mla_every=1, mla_layers=None)
    model, tokens = _seeded(config, length + 1, device)
    if implementation == "fla":
        _use_fla(model)
    model.recompute = length > _MOST_TOKENS_KEPT
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def piece_loss(features: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(model.head(features).float(), targets, reduction="sum") / length

    def step() -> Tensor:
        with _precision(device):
            features = model.features(tokens[:, :-1])[0]
            pieces = list(zip(features.split(_LOSS_PIECE), tokens[0, 1:].split(_LOSS_PIECE), strict=True))
            run: Any = functools.partial(checkpoint, piece_loss, use_reentrant=False) if pieces[1:] else piece_loss
            loss = torch.stack([run(*piece) for piece in pieces]).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.balance_experts()
        return loss.detach()

    losses, seconds = zip(*(_timed(step, device) for _ in range(_WARM_UP_STEPS + _TIMED_STEPS)), strict=True)
    if not torch.stack(losses).isfinite().all():
        raise FloatingPointError("the loss is not finite")
    # The weights and AdamW's two moments are there before the step begins.
    held = torch.cuda.memory_allocated() if device.type == "cuda" else 3 * sum(p.nbytes for p in model.parameters())
    peak = held + measure.extra_bytes(step, device)
    speed = length / statistics.median(seconds[_WARM_UP_STEPS:])
    print(f"{count_parameters(config).total:>16,}{speed:>12,.0f}{peak / 2**20:>12,.0f}{losses[0]:>12.4f}")
    return True


def _use_fla(model: LanguageModel) -> None:
    """Puts FLA's kernels in each KDA layer, as its own layer has them: the convolution, KDA and the gated norm."""
    os.environ.update(TERCET_FLA="0", FLA_FLASH_KDA="0")  # FLA must mean its own kernels, not ours behind its name
    chunk_kda = importlib.import_module("fla.ops.kda").chunk_kda
    modules = importlib.import_module("fla.modules")
    for layer in model.modules():
        if isinstance(layer, DeltaAttention):
            _replace_kernels(layer, chunk_kda, modules, model.config)


def _replace_kernels(layer: Any, chunk_kda: Any, modules: Any, config: Config) -> None:
    weight = layer.convolution.weight
    convolution = modules.ShortConvolution(len(weight), config.convolution_width, activation="silu")
    convolution.weight = torch.nn.Parameter(weight.detach()[:, None])
    layer.convolution = _FlaConvolution(convolution)
    norm = modules.FusedRMSNormGated(config.kda_head_size, activation="sigmoid", eps=config.norm_epsilon)
    norm.weight = layer.norm.weight
    layer.norm = norm
    layer.chunk_kernel = functools.partial(chunk_kda, safe_gate=config.gate_lower_bound is not None)


class _FlaConvolution(torch.nn.Module):
    def __init__(self, convolution: torch.nn.Module) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, x: Tensor, *_: object) -> Any:
        return self.convolution(x)


@torch.no_grad()
def _prefill_and_decode(config: Config, length: int, sizes: Sizes, device: torch.device) -> bool:
    mla_layers = sum(map(config.is_mla, range(config.layers)))
    print(f"\n{count_parameters(config).total:,} parameters, with MLA in {mla_layers} of {config.layers} layers")
    model, tokens = _seeded(config, length, device)
    cache = Cache()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()

    def prefill() -> Tensor:
        for piece in tokens.split(sizes.piece, dim=1):
            features = model.features(piece, cache=cache)
        first: Tensor = model.head(features[:, -1:]).argmax(-1)
        return first

    def decode(token: Tensor) -> tuple[Tensor, Tensor]:
        inputs, logits = [], []
        for _ in range(_DECODED):
            inputs.append(token)
            logits.append(model(token, cache=cache))
            token = logits[-1].argmax(-1)
        return torch.cat(inputs, dim=1), torch.cat(logits, dim=1).float()

    with _precision(device):
        first, seconds = _timed(prefill, device)
        print(f"prefill: {length:,} tokens in pieces of {sizes.piece:,}, {length / seconds:,.0f} tokens/s")
        before, routers = copy.copy(cache), list(map(_RecordedRouter, model._routed_experts()))
        (decoded, logits), seconds = _timed(lambda: decode(first), device)
        print(f"decode: {_DECODED} tokens from there, {seconds / _DECODED * 1e3:.2f} ms each")
        for router in routers:
            router.replay()
        expected = model(decoded, cache=before).float()
    if device.type == "cuda":
        print(f"peak memory: {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB")
    error = float((logits - expected).norm() / expected.norm())
    is_right = error <= sizes.error_limit
    verdict = f"{'within' if is_right else 'FAILED, not within'} {sizes.error_limit}"
    print(f"check: their logits differ by {error:.1e} from those of one piece with the same routing: {verdict}")
    return is_right


class _RecordedRouter:
    """Rounding decides a near tie between experts, so two passes can only be compared if they route alike."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._route = layer, layer.route
        self._choices: list[tuple[Tensor, Tensor]] = []
        layer.route = self._record

    def replay(self) -> None:
        self._layer.route = lambda _: [torch.cat(parts, dim=1) for parts in zip(*self._choices, strict=True)]

    def _record(self, x: Tensor) -> tuple[Tensor, Tensor]:
        self._choices.append(self._route(x))
        return self._choices[-1]


def _seeded(config: Config, length: int, device: torch.device) -> tuple[LanguageModel, Tensor]:
    torch.manual_seed(0)
    with device:
        tokens = torch.randint(config.vocab_size, (1, length))
        return LanguageModel(config), tokens


def _precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def _timed(call: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - start
