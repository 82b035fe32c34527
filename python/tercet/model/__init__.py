"""Kimi K3's architecture, from one configuration. See docs/model.md."""

from tercet.model.cache import Cache
from tercet.model.checkpoint import load, save
from tercet.model.config import Config, VisionConfig
from tercet.model.generation import generate, generate_batch
from tercet.model.kimi_linear import export_kimi_linear, import_kimi_linear
from tercet.model.language_model import LanguageModel
from tercet.model.presets import PRESETS, count_parameters, preset

__all__ = [
    "PRESETS",
    "Cache",
    "Config",
    "LanguageModel",
    "VisionConfig",
    "count_parameters",
    "export_kimi_linear",
    "generate",
    "generate_batch",
    "import_kimi_linear",
    "load",
    "preset",
    "save",
]
