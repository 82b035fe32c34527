"""Any causal language model of `transformers` as a policy.

Few chat templates know tools, and each has its own syntax for them. So commands are fenced blocks, which any model can
write, and their output comes back as the user's next message.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

from tercet.rl._episode import Episode, Message, Reply, out_of_context, since_last_reply, tool_call

PREFACE = """\
You work in a Linux shell. To run a command, reply with one block like this, and wait for its output:

```bash
ls
```

When you are done, reply with your answer alone, without a block.

"""
_OPENING = re.compile(r"(`{3,})(?:bash|sh|shell)[ \t]*\r?\n", re.IGNORECASE)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*['"\\]?(\w+)""")
_MARK = "\ue000"  # stands for a text while the template is rendered


class HuggingFacePolicy:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        batch: int = 16,
        preface: str = PREFACE,
    ) -> None:
        """`preface` goes before each instruction. Sampling uses PyTorch's global generator."""
        self.model, self._tokenizer = model, tokenizer
        self._max_tokens, self._temperature, self._batch, self._preface = max_tokens, temperature, batch, preface
        ends = model.generation_config.eos_token_id
        self._ends = sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})
        self._opening = self._render("user").split(_MARK)
        self._between = self._render("user", "assistant", "user").split(_MARK)[-2:]

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        prompts = [self._prompt(episode) for episode in episodes]
        context = getattr(self.model.config, "max_position_embeddings", None) or float("inf")
        replies = [out_of_context(episode) for episode in episodes]
        rows = [row for row, prompt in enumerate(prompts) if len(prompt) + self._max_tokens <= context]
        for start in range(0, len(rows), self._batch):
            batch = rows[start : start + self._batch]
            for row, reply in zip(batch, self._sample([prompts[row] for row in batch]), strict=True):
                replies[row] = reply
        return replies

    def _render(self, *roles: str) -> str:
        if not self._tokenizer.chat_template:
            turns = "".join(f"{role.title()}:\n{_MARK}\n\n" for role in roles)
            return f"{self._tokenizer.bos_token or ''}{turns}Assistant:\n"
        messages = [{"role": role, "content": _MARK} for role in roles]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def _prompt(self, episode: Episode) -> list[int]:
        """What was sampled is never encoded again, which could give other tokens."""
        text = "\n\n".join(message["content"] or "[no output]" for message in since_last_reply(episode.messages))
        history = episode.token_ids or []
        before, after = self._between if history else self._opening
        if history and history[-1] in self._ends:
            before = before.removeprefix(self._tokenizer.decode(history[-1:]))
        text = text if history else self._preface + text
        if any(special in text for special in self._tokenizer.all_special_tokens):  # output must not forge a turn
            return history + self._encode(before) + self._encode(text, split_special_tokens=True) + self._encode(after)
        return history + self._encode(before + text + after)

    def _encode(self, text: str, **options: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, **options))

    def _sample(self, prompts: Sequence[list[int]]) -> list[Reply]:
        width, pad = max(map(len, prompts)), self._ends[0] if self._ends else 0
        ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        attended = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        recorder = _Recorder(self._temperature)
        output = self.model.generate(
            input_ids=ids,
            attention_mask=attended.to(ids.device),
            max_new_tokens=self._max_tokens,
            eos_token_id=self._ends or None,
            pad_token_id=pad,
            logits_processor=[recorder],
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
        )
        replies = []
        logprobs = torch.stack(recorder.logprobs, 1).tolist()
        for prompt, tokens, scores in zip(prompts, output[:, width:].tolist(), logprobs, strict=True):
            length = next((index + 1 for index, token in enumerate(tokens) if token in self._ends), len(tokens))
            text = self._tokenizer.decode(tokens[:length], skip_special_tokens=True)
            replies.append(Reply(_message(text), prompt, tokens[:length], scores[:length]))
        return replies


def _message(text: str) -> Message:
    thoughts, end, said = text.rpartition("</think>")  # a template may have opened them
    if not end and text.lstrip().startswith("<think>"):
        thoughts, said = text, ""
    message: Message = {"role": "assistant", "content": said}
    if thoughts := thoughts.strip().removeprefix("<think>").strip():
        message["reasoning_content"] = thoughts
    if (command := _first_block(said)) is not None:
        message["tool_calls"] = [tool_call(command.strip())]
    return message


def _first_block(text: str) -> str | None:
    """A fence inside a here-document does not end it."""
    if not (opening := _OPENING.search(text)):
        return None
    fence, lines, position = opening[1], text[opening.end() :].splitlines(keepends=True), 0
    while position < len(lines):
        line = lines[position]
        if line.lstrip().startswith(fence) or line.rstrip().endswith(fence):
            return "".join(lines[:position]) + ("" if line.lstrip().startswith(fence) else line.rstrip()[: -len(fence)])
        position += 1
        for word in _HERE_DOCUMENT.findall(line):
            position = next((at + 1 for at in range(position, len(lines)) if lines[at].strip() == word), position)
    return None


class _Recorder:
    """Samples by itself, so that a model's own top-k or top-p cannot make the log-probabilities untrue."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self.logprobs: list[torch.Tensor] = []

    def __call__(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logprobs = (scores.float() / (self._temperature or 1)).log_softmax(-1)
        chosen = torch.multinomial(logprobs.exp(), 1) if self._temperature else logprobs.argmax(-1, keepdim=True)
        self.logprobs.append(logprobs.gather(-1, chosen)[:, 0])
        return torch.full_like(scores, -torch.inf).scatter(-1, chosen, 0.0)
