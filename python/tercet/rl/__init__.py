"""Reinforcement learning on tasks that run in sandboxes. See docs/rl.md."""

import importlib
from typing import TYPE_CHECKING, Any

from tercet.rl._environment import Environment
from tercet.rl._episode import Episode, Policy, Reply
from tercet.rl._openai_policy import OpenAIPolicy
from tercet.rl._task import Task
from tercet.rl._task_folder import load_tasks

if TYPE_CHECKING:
    from tercet.rl._hugging_face_policy import HuggingFacePolicy
    from tercet.rl._tercet_policy import TercetPolicy

__all__ = [
    "Environment",
    "Episode",
    "HuggingFacePolicy",
    "OpenAIPolicy",
    "Policy",
    "Reply",
    "Task",
    "TercetPolicy",
    "load_tasks",
]

_NEED_PYTORCH = {"HuggingFacePolicy": "_hugging_face_policy", "TercetPolicy": "_tercet_policy"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_PYTORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_PYTORCH[name]}"), name)
