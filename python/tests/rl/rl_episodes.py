"""Episodes without sandboxes, for the tests of policies and of learning."""

from tercet.model import LanguageModel, preset, save
from tercet.rl import Episode, Task


def begin(instruction):
    return Episode(Task(name="task", instruction=instruction), [{"role": "user", "content": instruction}])


def take_turn(policy, episodes, output="output"):
    for episode, reply in zip(episodes, policy.act(episodes), strict=True):
        episode.replies.append(reply)
        episode.messages += [reply.message, {"role": "tool", "tool_call_id": "call", "content": output}]


def save_small_model(folder):
    save(LanguageModel(preset("tiny", width=32, layers=2, mla_every=2, kda_heads=1, mla_heads=1)), folder)
    return folder
