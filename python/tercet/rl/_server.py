"""Finds the user's sandbox server, or starts one."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator

from tercet import native
from tercet.rl._client import Address, SandboxError

# The server ends, and its folder goes, when our end of the pipe closes. So it does not outlive us, however we end.
_LIFELINE = """
state=$1; shift
"$@" --state "$state" &
exec >&-
read -r _
kill $! 2>/dev/null
wait $!
rm -rf "$state"
"""


def users_server() -> Address | None:
    """The one that the E2B SDK would use."""
    url = os.environ.get("E2B_API_URL", "").rstrip("/")
    if not url:
        return None
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"E2B_API_URL must begin with http:// or https://, not {url!r}")
    return Address(url, os.environ.get("E2B_SANDBOX_URL", url).rstrip("/"), os.environ.get("E2B_API_KEY", ""))


@contextlib.contextmanager
def server(*, outbound: bool) -> Iterator[Address]:
    if address := users_server():
        yield address
        return
    command = [str(native.program("tercet-sandbox")), "serve", "--json", "--listen", "127.0.0.1:0", "--local-images"]
    command += ["--spare-machines", "4", *([] if outbound else ["--no-outbound"])]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            ["sh", "-c", _LIFELINE, "sh", tempfile.mkdtemp(prefix="tercet-sandboxes-"), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # after Ctrl-C we still need it, to remove our sandboxes
        ) as process,
    ):
        text = ""
        for line in process.stdout or ():
            text += line
            if line.rstrip().endswith("}"):
                break
        announced = json.loads(text or "{}")
        if "E2B_API_URL" not in announced:
            log.seek(0)
            raise SandboxError(f"the sandbox server did not start: {announced.get('error') or _error_in(log.read())}")
        yield Address(announced["E2B_API_URL"], announced["E2B_SANDBOX_URL"], announced["E2B_API_KEY"])


def _error_in(log: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.loads(log.strip().splitlines()[-1])["error"])
    return log[-2000:].strip()
