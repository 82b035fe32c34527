"""Scores a finished episode, in a fork that is then thrown away."""

import contextlib
import posixpath
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tercet.rl._client import Client, RefusedError, Sandbox, SandboxError
from tercet.rl._task import File, Task

MAX_COPIED_FILES = 10_000
MAX_COPIED_BYTES = 2**28
NOT_RUN = "[the check ended with status 126 or 127: a command is missing, or cannot be run]"
_MAX_REPLY_BYTES = 100_000  # it travels in a variable


class Verdict(NamedTuple):
    reward: float
    reason: str = ""


def judge(client: Client, task: Task, prepared: str, final: str, reply: str) -> Verdict:
    """`prepared` and `final` are snapshots from before and after the episode."""
    if task.check is None:
        return Verdict(float(reply.strip() == task.answer))
    is_clean = task.judge_paths is not None
    paths = [posixpath.normpath(posixpath.join(task.machine.workdir, path)) for path in task.judge_paths or ()]
    try:
        work = None
        if paths and final != prepared:
            with _fork(client, task, final) as sandbox:
                work = _collect(client, sandbox, paths)
        with _fork(client, task, prepared if is_clean else final) as sandbox:
            if work is not None:
                for path in paths:
                    client.remove(sandbox, path)
                client.upload(sandbox, "/", work, task.machine.user)
            reward, reason = _check(client, sandbox, task, task.check, reply)
            if work is not None and not reward:
                copied = {file.path for file in work}
                reason += "".join(f"\n[the episode left no {path}]" for path in paths if path not in copied)
            return Verdict(reward, reason)
    except RefusedError as error:
        if final == prepared:
            raise
        return Verdict(0.0, f"the episode left nothing that can be checked: {error}")


@contextlib.contextmanager
def _fork(client: Client, task: Task, snapshot: str) -> Iterator[Sandbox]:
    sandbox = client.create(snapshot, task.check_timeout, network=task.machine.network == "always")
    try:
        yield sandbox
    finally:
        client.discard(sandbox)


def _check(client: Client, sandbox: Sandbox, task: Task, check: str, reply: str) -> Verdict:
    machine = task.machine
    # A name that the policy cannot have prepared, in memory, since it may have filled the disk.
    folder = f"/run/judge-{uuid.uuid4().hex}"
    # Each kind of request costs an emulated guest tens of milliseconds, so there are few.
    tests = [file._replace(path=f"tests/{file.path}") for file in task.tests]
    client.upload(sandbox, folder, [File("reward", b""), *tests], machine.user)
    variables = {
        "TERCET_TESTS": f"{folder}/tests" if tests else folder,
        "TERCET_REWARD": f"{folder}/reward",
        "TERCET_ANSWER": task.answer or "",
        "TERCET_REPLY": reply.strip()
        .replace("\0", "")
        .encode(errors="replace")[:_MAX_REPLY_BYTES]
        .decode(errors="ignore"),
    }
    output, status, _ = client.run(
        sandbox,
        [machine.shell, "-ec", check],
        user=machine.user,
        folder=machine.workdir,
        timeout=task.check_timeout,
        variables=variables,
    )
    if status != 0:
        ending = {None: "\n[the check ran out of time]", 126: f"\n{NOT_RUN}", 127: f"\n{NOT_RUN}"}
        return Verdict(0.0, output + ending.get(status, ""))
    written = client.download(sandbox, variables["TERCET_REWARD"], 100).decode(errors="replace").strip()
    with contextlib.suppress(ValueError):
        if 0 <= (reward := float(written or 1)) <= 1:
            return Verdict(reward, output)
    raise SandboxError(f"check.sh wrote {written!r} to $TERCET_REWARD, which is not a number from 0 to 1")


def _collect(client: Client, sandbox: Sandbox, paths: Sequence[str]) -> list[File]:
    """Plain files and folders only: a link could point the check at its own tests."""
    files: dict[str, File] = {}
    room = MAX_COPIED_BYTES
    waiting = [(path, entry) for path in paths if (entry := client.describe(sandbox, path))]
    while waiting:
        path, entry = waiting.pop()
        # A name that is not UTF-8 is listed with U+FFFD, and cannot be asked for.
        if "symlinkTarget" in entry or ("\ufffd" in path and not client.describe(sandbox, path)):
            continue
        if entry["type"] == "FILE_TYPE_FILE":
            data = client.download(sandbox, path, room + 1)
            room -= len(data)
            files[path] = File(path, data, 0o755 if entry.get("mode", 0) & 0o100 else 0o644)
        elif entry["type"] == "FILE_TYPE_DIRECTORY":
            files[path] = File(path, None)
            children = client.list_folder(sandbox, path)
            # The names come from a machine that the policy controlled.
            waiting += [(f"{path}/{child['name']}", child) for child in children if _is_name(child["name"])]
        if room < 0 or len(files) + len(waiting) > MAX_COPIED_FILES:
            raise RefusedError(f"`judge_paths` hold over {MAX_COPIED_FILES:,} files or {MAX_COPIED_BYTES >> 20} MiB")
    return list(files.values())


def _is_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name
