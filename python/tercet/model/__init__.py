"""A hybrid language model in the style of Kimi K3: three KDA layers to each gated MLA layer."""

from tercet.model.checkpoint import load, save
from tercet.model.config import Config
from tercet.model.generation import generate
from tercet.model.language_model import Cache, LanguageModel

__all__ = ["Cache", "Config", "LanguageModel", "generate", "load", "save"]
