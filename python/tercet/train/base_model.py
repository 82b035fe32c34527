"""What fine-tuning starts from: a run's folder, or a Kimi Linear with a tokenizer that has no controls yet."""

import dataclasses
from pathlib import Path

import torch

from tercet.model import LanguageModel, checkpoint, import_kimi_linear, load
from tercet.train import sampling
from tercet.train.tokenizer import TOKENIZER, VOCABULARY, ByteTokenizer, Control, Tokenizer, read_tokenizer


def read_base(path: Path) -> tuple[LanguageModel, Tokenizer]:
    folder = path if path.is_dir() else path.parent
    is_hugging_faces = (folder / "config.json").is_file() and not checkpoint.is_ours(path)
    model = import_kimi_linear(folder) if is_hugging_faces else load(path)
    has_bytes = not is_hugging_faces and model.config.vocab_size == ByteTokenizer().vocab_size
    if has_bytes or (folder / VOCABULARY).exists():
        return model, sampling.tokenizer_of(path, model.config)
    if not (folder / TOKENIZER).exists():
        raise FileNotFoundError(
            f"the model in {folder} has {model.config.vocab_size:,} tokens, and no {TOKENIZER} or {VOCABULARY}; "
            f"put its {TOKENIZER} there"
        )
    tokenizer = read_tokenizer(folder)
    if (size := tokenizer.control(Control.END_OF_TEXT)) > model.config.vocab_size:
        raise ValueError(f"{folder / TOKENIZER} has {size:,} tokens, but its model only {model.config.vocab_size:,}")
    return _with_vocabulary(model, tokenizer.vocab_size), tokenizer


def _with_vocabulary(model: LanguageModel, size: int) -> LanguageModel:
    """Rows that no token uses go. New ones lie near the mean, where they disturb the other tokens' odds least."""
    state, generator = model.state_dict(), torch.Generator().manual_seed(0)
    for name in ("embedding.weight", "head.weight"):
        rows = state[name][:size]
        noise = torch.randn(size - len(rows), rows.shape[1], generator=generator)
        state[name] = torch.cat([rows, rows.mean(0) + 0.1 * rows.std(0) * noise])
    with torch.device("meta"):
        resized = LanguageModel(dataclasses.replace(model.config, vocab_size=size))
    resized.load_state_dict(state, assign=True)
    return resized
