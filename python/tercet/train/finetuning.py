"""`tercet finetune`: a trained model, on conversations."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tercet.model import Config, LanguageModel
from tercet.train import sampling
from tercet.train.base_model import read_base
from tercet.train.conversations import Conversations, Record, read_conversations, write_conversations
from tercet.train.logs import Unit, note
from tercet.train.plan import Data, Losses, Prepare, source_name
from tercet.train.settings import Settings
from tercet.train.tokenizer import Control, Tokenizer

CONTEXT = 8192


class Finetuning:
    command = "finetune"
    is_chat = True
    learning_rate_share = 0.25

    def __init__(self, base: Path, conversations: Path | Iterable[Mapping[str, Any]], settings: Settings) -> None:
        if settings.model is not None or settings.vocab_size is not None:
            raise ValueError("fine-tuning keeps the base's model and vocabulary")
        self.settings, self._conversations = settings, conversations
        self._base = base.resolve()  # it may be runs/latest, which this run will move
        self._loaded: tuple[LanguageModel, Tokenizer] | None = None
        self.sources = {"data": source_name(conversations), "base": source_name(self._base)}

    def config(self) -> Config:
        return self._loaded_base()[0].config

    def open_sources(self) -> Prepare:
        tokenizer = self._loaded_base()[1]
        if isinstance(self._conversations, Path):
            records: Iterable[Record] = read_conversations(self._conversations, note)
        else:
            records = ((f"conversation {n}", record) for n, record in enumerate(self._conversations, start=1))

        def prepare(folder: Path) -> tuple[Tokenizer, Config]:
            write_conversations(folder, records, tokenizer, self.settings.context or CONTEXT, note)
            return tokenizer, self.config()

        return prepare

    def read_data(self, folder: Path) -> Data:
        self._examples = examples = Conversations(folder)
        name = f"{self._conversations}: " if isinstance(self._conversations, Path) else ""
        return Data(
            examples,
            Unit("token", 1.0),
            f"Chats   {name}{len(examples.training):,} to train on, {len(examples.held_out):,} held out; "
            f"{examples.learned_count:,} of {examples.token_count:,} tokens are the assistant's",
            self.settings.steps * self.settings.batch_size / len(examples.training),
        )

    def initialize(self, model: LanguageModel) -> None:
        if self.config() != model.config:
            raise ValueError(f"the model in {self._base} has changed since this run began")
        model.load_state_dict(self._loaded_base()[0].state_dict())
        self._loaded = None

    def summarize(self, vocab_size: int, before: float | None, after: float | None) -> Losses:
        losses = {"Held-out loss before": before, "Held-out loss after": after}
        levels = {label: loss / math.log(2) for label, loss in losses.items() if loss is not None}
        return Losses(levels, {"heldout_loss_before": before})

    def print_sample(self, model: LanguageModel, tokenizer: Tokenizer) -> None:
        examples = self._examples.held_out_examples() or [self._examples.training_example(0, 0)]
        tokens = min((example.tokens.tolist() for example in examples), key=len)
        prompt = tokens[: tokens.index(tokenizer.control(Control.ASSISTANT)) + 1]
        shown = sampling.printable(tokenizer.decode(prompt))
        print(f"\nSample, from the decode kernel:\n\n{'...' * (len(shown) > 300)}{shown[-300:]}", end="")
        sampling.print_tokens(model, tokenizer, prompt, sampling.Sampling(100, 0.7, self.settings.seed))

    def _loaded_base(self) -> tuple[LanguageModel, Tokenizer]:
        self._loaded = self._loaded or read_base(self._base)
        return self._loaded
