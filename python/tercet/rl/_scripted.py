"""The two policies that show a task to be sound: its own solution must score 1, and doing nothing 0."""

from collections.abc import Sequence

from tercet.rl._episode import Episode, Reply


class Oracle:
    """Runs the solution, and replies with what it printed."""

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        return [
            Reply.answer(episode.messages[-1]["content"])
            if episode.replies
            else Reply.command(episode.task.solution or "")
            for episode in episodes
        ]


class Idle:
    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        return [Reply.answer("") for _ in episodes]
