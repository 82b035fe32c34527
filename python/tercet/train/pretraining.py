"""`tercet train`: a new model, on documents."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tercet.model import Config, LanguageModel
from tercet.train import sampling
from tercet.train.corpus import Corpus, write_corpus
from tercet.train.documents import Document, read_documents, standard_library_documents
from tercet.train.logs import Unit, note
from tercet.train.plan import Data, Losses, Prepare, source_name
from tercet.train.settings import Settings
from tercet.train.tokenizer import ByteTokenizer, Tokenizer, read_tokenizer, report_losses, train_tokenizer

CONTEXT = 128

_MOST_CHECKED_PIECES = 4096


class Pretraining:
    command = "train"
    is_chat = False
    learning_rate_share = 1.0

    def __init__(
        self, documents: Path | Iterable[str] | None, tokenizer: Path | Tokenizer | None, settings: Settings
    ) -> None:
        if tokenizer is not None and settings.vocab_size is not None:
            raise ValueError("--vocab-size is for a tokenizer that is trained here, so it cannot go with --tokenizer")
        self.settings, self._documents, self._tokenizer = settings, documents, tokenizer
        self.sources = {"data": source_name(documents), "tokenizer": source_name(tokenizer)}

    def config(self) -> Config:
        config = self.settings.config()
        return dataclasses.replace(config, vocab_size=self.settings.vocab_size or config.vocab_size, vision=None)

    def open_sources(self) -> Prepare:
        given = read_tokenizer(self._tokenizer) if isinstance(self._tokenizer, Path) else self._tokenizer
        documents: Iterable[Document] = standard_library_documents()
        if self._documents is not None:
            documents = read_documents(self._documents, note) if isinstance(self._documents, Path) else self._documents

        def choose_tokenizer(sample: Iterator[str]) -> Tokenizer:
            if given is None:
                return self._new_tokenizer(sample)
            pieces = list(itertools.islice(sample, _MOST_CHECKED_PIECES))
            report_losses(given, pieces[:: 1 + len(pieces) // 128], note)
            return given

        def prepare(folder: Path) -> tuple[Tokenizer, Config]:
            tokenizer = write_corpus(folder, documents, choose_tokenizer)
            return tokenizer, dataclasses.replace(self.config(), vocab_size=tokenizer.vocab_size)

        return prepare

    def read_data(self, folder: Path) -> Data:
        settings = self.settings
        self._corpus = corpus = Corpus(folder, settings.context or CONTEXT)
        source = "the Python standard library" if self._documents is None else self._documents
        name = f"{os.fspath(source)}: " if isinstance(source, str | Path) else ""
        size = f"{corpus.training_bytes:,} bytes"
        if len(corpus.training) != corpus.training_bytes:
            size += f" ({len(corpus.training):,} tokens)"
        return Data(
            corpus,
            Unit("byte", corpus.training_bytes / len(corpus.training)),
            f"Text    {name}{size} to train on, {corpus.held_out_bytes:,} held out",
            settings.steps * settings.batch_size * corpus.longest / len(corpus.training),
        )

    def initialize(self, model: LanguageModel) -> None:
        pass

    def summarize(self, vocab_size: int, before: float | None, after: float | None) -> Losses:
        assert after is not None  # a corpus always has text held out
        scale = len(self._corpus.held_out) / self._corpus.held_out_bytes / math.log(2)
        held_out, baseline = after * scale, self._corpus.frequency_loss(vocab_size) * scale
        if after > 2 * math.log(vocab_size):
            note("the held-out loss is far above that of guessing, so the run has diverged; lower --learning-rate")
        return Losses(
            {"Held-out loss": held_out, f"{'Byte' if vocab_size == 256 else 'Token'}-frequency baseline": baseline},
            {"heldout_bits_per_byte": held_out, "baseline_bits_per_byte": baseline},
        )

    def print_sample(self, model: LanguageModel, tokenizer: Tokenizer) -> None:
        is_bytes = isinstance(tokenizer, ByteTokenizer)
        prompt = "" if self._documents is not None else "def " if is_bytes else "def"  # a word takes its own space
        print("\nSample, from the decode kernel:\n")
        how = sampling.Sampling(300 if is_bytes else 100, 0.7, self.settings.seed)
        sampling.print_continuation(model, tokenizer, prompt, how)

    def _new_tokenizer(self, sample: Iterator[str]) -> Tokenizer:
        if (size := self.config().vocab_size) == 256:
            return ByteTokenizer()
        tokenizer = train_tokenizer(sample, size)
        if tokenizer.vocab_size < size:
            note(f"this text has repeated pieces for a vocabulary of {tokenizer.vocab_size:,} only, not {size:,}")
        return tokenizer
