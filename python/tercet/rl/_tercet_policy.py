"""Tercet's own model as a policy."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from tercet.model import Cache, LanguageModel, generate_batch, load
from tercet.rl._episode import Episode, Message, Reply, since_last_reply
from tercet.train import chat
from tercet.train.placement import precision
from tercet.train.tokenizer import Control, Tokenizer, load_tokenizer


class TercetPolicy:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        """`folder` is one that `tercet train` or `tercet rl` wrote. `max_tokens` limits one turn."""
        self.model: LanguageModel = load(folder).to(device).eval()
        self._tokenizer: Tokenizer = load_tokenizer(Path(folder))
        self._max_tokens, self._temperature, self._device = max_tokens, temperature, torch.device(device)
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._cache = Cache()
        self._rows: dict[tuple[Episode, int], int] = {}

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        # What was sampled is never encoded again, which could give other tokens.
        histories = [episode.token_ids or [] for episode in episodes]
        news = [
            chat.prompt(self._tokenizer, since_last_reply(episode.messages) if history else episode.messages)
            for episode, history in zip(episodes, histories, strict=True)
        ]
        prompts = [history + new for history, new in zip(histories, news, strict=True)]
        rows = [self._rows.get((episode, len(episode.replies)), -1) for episode in episodes]
        is_cached = -1 not in rows
        self._cache, self._rows = self._cache.select(rows) if is_cached else Cache(), {}
        with precision(self._device):
            samples = generate_batch(
                self.model,
                news if is_cached else prompts,
                max_tokens=self._max_tokens,
                stop={self._tokenizer.control(Control.END)},
                temperature=self._temperature,
                generator=self._generator,
                cache=self._cache,
            )
        self._rows = {(episode, len(episode.replies) + 1): row for row, episode in enumerate(episodes)}
        return [
            Reply(self._message(sample.tokens, sample.stopped), prompt, sample.tokens, sample.log_probs)
            for prompt, sample in zip(prompts, samples, strict=True)
        ]

    def _message(self, tokens: Sequence[int], is_whole: bool) -> Message:
        try:
            if is_whole:
                message = chat.parse_reply(self._tokenizer, tokens)
                for call in message.get("tool_calls", ()):
                    del call["id"]  # the environment gives ids that differ between turns
                return message
        except chat.MalformedReplyError:
            pass
        label = "malformed" if is_whole else "cut off"
        return {"role": "assistant", "content": f"[{label}] {self._tokenizer.decode(tokens)}"}
