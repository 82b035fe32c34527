"""What a policy sees and says, and what a rollout returns."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any, Protocol

from tercet.rl._task import Task

Message = dict[str, Any]

TOOL = "bash"


@dataclasses.dataclass(frozen=True)
class Reply:
    """One turn of a policy."""

    message: Message
    """An assistant's message in OpenAI's form. One without `tool_calls` ends the episode."""
    prompt_ids: Sequence[int] | None = None
    """Every token that the model had read, earlier turns included."""
    token_ids: Sequence[int] | None = None
    logprobs: Sequence[float] | None = None
    """Of each token of the reply."""
    failure: str | None = None
    """Why the policy could give no turn, through no fault of its own. That masks the episode."""

    def __post_init__(self) -> None:
        if self.token_ids is not None and self.logprobs is not None and len(self.token_ids) != len(self.logprobs):
            raise ValueError(f"a reply has {len(self.token_ids)} tokens but {len(self.logprobs)} log-probabilities")

    @classmethod
    def command(cls, command: str) -> "Reply":
        return cls({"role": "assistant", "content": "", "tool_calls": [tool_call(command)]})

    @classmethod
    def answer(cls, text: str) -> "Reply":
        return cls({"role": "assistant", "content": text})


@dataclasses.dataclass(eq=False)
class Episode:
    task: Task
    messages: list[Message]
    replies: list[Reply] = dataclasses.field(default_factory=list)
    reward: float | None = None
    """None if the episode is masked."""
    failure: str | None = None
    """Why it is masked."""
    verdict: str = ""
    """What the check printed."""
    commands: int = 0
    snapshots: int = 0
    retries: int = 0

    @property
    def token_ids(self) -> list[int] | None:
        """The episode as one sequence. None if the policy gave no tokens, or if a prompt rewrote the earlier ones."""
        tokens: list[int] = []
        for reply in self.replies:
            if reply.prompt_ids is None or reply.token_ids is None or list(reply.prompt_ids[: len(tokens)]) != tokens:
                return None
            tokens = [*reply.prompt_ids, *reply.token_ids]
        return tokens

    @property
    def mask(self) -> list[bool] | None:
        """Which of `token_ids` to train on: those that the policy chose, and none if the episode is masked."""
        if (tokens := self.token_ids) is None:
            return None
        mask = [False] * len(tokens)
        for span in self._spans() if self.failure is None else ():
            mask[span] = [True] * (span.stop - span.start)
        return mask

    @property
    def logprobs(self) -> list[float] | None:
        """Of each of `token_ids` when it was sampled, and 0 for the others."""
        if (tokens := self.token_ids) is None or any(reply.logprobs is None for reply in self.replies):
            return None
        logprobs = [0.0] * len(tokens)
        for span, reply in zip(self._spans(), self.replies, strict=True):
            logprobs[span] = reply.logprobs or ()
        return logprobs

    def _spans(self) -> list[slice]:
        sizes = ((len(reply.prompt_ids or ()), len(reply.token_ids or ())) for reply in self.replies)
        return [slice(start, start + length) for start, length in sizes]


class Policy(Protocol):
    def act(self, episodes: Sequence[Episode]) -> Sequence[Reply]:
        """The next turn of each episode, from its `messages` or its `token_ids`."""


def no_reply(episode: Episode, why: str, *, is_masked: bool) -> Reply:
    return Reply({"role": "assistant", "content": f"[{why}]"}, episode.token_ids, [], [], why if is_masked else None)


def out_of_context(episode: Episode) -> Reply:
    """Before its first turn the policy has done nothing to fill it."""
    if episode.replies:
        return no_reply(episode, "the model's context is full", is_masked=False)
    return no_reply(episode, "the instruction and max_tokens exceed the model's context", is_masked=True)


def tool_call(command: str) -> Message:
    return {"type": "function", "function": {"name": TOOL, "arguments": json.dumps({"command": command})}}


def command_of(call: Message) -> str:
    """Raises ValueError with words meant for the policy."""
    function = call.get("function")
    if not isinstance(function, dict) or function.get("name") != TOOL:
        raise ValueError(f"the only tool is {TOOL}")
    arguments = function.get("arguments")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError("the arguments are not JSON") from None
    if not isinstance(arguments, dict) or not isinstance(command := arguments.get("command"), str):
        raise ValueError("give a command, as text")
    return command


def since_last_reply(messages: Sequence[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] != "assistant", reversed(messages)))[::-1]
