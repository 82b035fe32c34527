"""What a run is asked to do."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tercet.model import PRESETS, Config, preset

DEFAULT_MODEL = Config(feed_forward_width=128, experts=8, experts_per_token=2, expert_width=64)

# These change how a step is computed and not its result, so a resumed run may have others.
_FREE = ("micro_batch_size", "recompute", "save_every")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is the flag of its name in docs/training.md. None is the stage's default."""

    steps: int = 500
    batch_size: int = 8
    context: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    precision: str = "auto"
    model: Config | str | None = None
    vocab_size: int | None = None
    micro_batch_size: int | None = None
    recompute: bool = False
    save_every: int | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Settings":
        try:
            settings = cls(**fields)
            is_config = isinstance(fields.get("model"), Mapping)
            return dataclasses.replace(settings, model=Config(**fields["model"])) if is_config else settings
        except TypeError as error:
            raise ValueError(f"the run has a setting that this release lacks ({error}); upgrade Tercet") from error

    def config(self) -> Config:
        return preset(self.model) if isinstance(self.model, str) else self.model or DEFAULT_MODEL

    def check_continues(self, earlier: "Settings") -> None:
        for name in (field.name for field in dataclasses.fields(self) if field.name not in _FREE):
            if (before := getattr(earlier, name)) != getattr(self, name):
                if isinstance(before, Config) and isinstance(self.model, Config):
                    old, new = dataclasses.asdict(before), dataclasses.asdict(self.model)
                    field = next(field for field in old if old[field] != new[field])
                    raise ValueError(f"the run's model has {field} {old[field]}, and cannot resume with {new[field]}")
                flag = f"--{name.replace('_', '-')}"
                began = f"without {flag}" if before is None else f"with {flag} {before}"
                raise ValueError(f"the run began {began}, and cannot resume with {getattr(self, name)}")


def usual_learning_rate(config: Config) -> float:
    return float(4e-3 * (128 / config.width) ** 0.75)


def model_named(name: str) -> Config | str:
    """`--model`: a preset, or a JSON file of Config's fields, which change those of its "preset" if it has one."""
    if name.lower() in PRESETS:
        return name.lower()
    if not (path := Path(name)).is_file():
        raise ValueError(f"--model {name} is neither a file nor one of {', '.join(PRESETS)}")
    if path.suffix == ".safetensors":
        raise ValueError("--model takes a model's shape, and not its weights; `tercet finetune` starts from those")
    try:
        if not isinstance(fields := json.loads(path.read_bytes()), dict):
            raise ValueError('it must hold one object, like {"preset": "tiny", "width": 256}')
        base = fields.pop("preset", None)
        if unknown := sorted(set(fields) - {field.name for field in dataclasses.fields(Config)}):
            raise ValueError(f"Config has no field {', '.join(unknown[:10])}")
        return Config(**fields) if base is None else preset(str(base).strip().lower(), **fields)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot read the model in {path}: {error}") from error
