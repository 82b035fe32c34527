"""Memory that all ranks of a group map: a chunk for each, end to end. The chunks travel as file descriptors."""

import contextlib
import itertools
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tercet.ep import _native
from tercet.ep._errors import CommunicationError
from tercet.ep._group import Group

# The members of the group, and the bytes of a chunk.
_SHARED: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[tuple[int, ...], int]]" = weakref.WeakKeyDictionary()
_ROTATED: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_PARTIAL: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # some ranks' chunks are not real


class CannotShareError(CommunicationError):
    """Raised on every rank, or on none."""


def granularity(device: torch.device) -> int:
    with _native.using(device):
        return int(_native.library().granularity(_native.index_of(device)))


def find_nodes(group: Group) -> tuple[int, ...]:
    """Collective. The first rank of each run of ranks on one machine, then their number; or empty for one level."""
    hosts = group.gather("finding the nodes", _host())
    starts = [rank for rank, host in enumerate(hosts) if rank == 0 or host != hosts[rank - 1]]
    return (*starts, group.size) if 1 < len(starts) < group.size else ()


def share(
    group: Group, least_bytes: int, device: torch.device, node_starts: Sequence[int] = (), *, local_first: bool = False
) -> Tensor:
    """Zeroed bytes [ranks, chunk], with chunk i in rank i's memory; or with `local_first`, in rank (this + i)'s.

    With `node_starts`, the chunks of other nodes' ranks all alias one spare."""
    nodes = itertools.starmap(range, itertools.pairwise(node_starts or (0, group.size)))
    near = next(node for node in nodes if group.rank in node)
    with contextlib.ExitStack() as stack, _native.using(device):
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        name = f"tercet-ep-{secrets.token_hex(16)}"
        with _all_or_none(group, "allocating shared memory"):
            unit = granularity(device)
            chunk_bytes = max(1, -(-least_bytes // unit)) * unit
            own = _allocate(stack, chunk_bytes, device)
            listener.bind(f"\0{name}")
            listener.listen(group.size)

        hosts, names = zip(*group.gather("sharing memory", [_host(), name]), strict=True)
        if not node_starts and (apart := [rank for rank, host in enumerate(hosts) if host != hosts[0]]):
            message = f"rank {apart[0]} is not on rank 0's machine, in its network namespace and under its user"
            raise CannotShareError(message, apart)

        with _all_or_none(group, "mapping shared memory"):
            descriptors = [_allocate(stack, chunk_bytes, device) if node_starts else own] * group.size
            addresses = {rank: names[rank] for rank in near}
            descriptors[near.start : near.stop] = _swap_descriptors(stack, group, listener, addresses, own)
            start = group.rank if local_first else 0
            memory = _map(chunk_bytes, descriptors[start:] + descriptors[:start], device)
            if device.type == "cuda":  # the CPU's comes zeroed, and takes no room until it is touched
                memory[group.rank - start].zero_()
                torch.cuda.current_stream().synchronize()
    _SHARED[memory.untyped_storage()] = group.members, chunk_bytes
    if node_starts:
        _PARTIAL.add(memory.untyped_storage())
    if local_first:
        _ROTATED.add(memory.untyped_storage())
    return memory


def stand_in(group: Group, chunk_bytes: int, device: torch.device, *, local_first: bool) -> Tensor:
    """Like `share`, for ranks that cannot: only this rank's chunk is real, and the others all alias one spare."""
    with contextlib.ExitStack() as stack, _native.using(device):
        descriptors = [_allocate(stack, chunk_bytes, device)] * group.size
        own = 0 if local_first else group.rank
        descriptors[own] = _allocate(stack, chunk_bytes, device)
        memory = _map(chunk_bytes, descriptors, device)
        memory[own].zero_()
        _PARTIAL.add(memory.untyped_storage())
        if local_first:
            _ROTATED.add(memory.untyped_storage())
        return memory


def is_local_first(pool: Tensor) -> bool:
    return pool.untyped_storage() in _ROTATED


def is_partial(x: Tensor) -> bool:
    return x.untyped_storage() in _PARTIAL


def is_shared(pool: Tensor, group: Group) -> bool:
    """Whether `pool[r]` lies in rank r's memory, for each rank of this node."""
    members, chunk_bytes = _SHARED.get(pool.untyped_storage(), (None, 0))
    return group.size == 1 or (members == group.members and pool.stride(0) * pool.element_size() == chunk_bytes)


@contextlib.contextmanager
def _all_or_none(group: Group, step: str) -> Iterator[None]:
    failure = None
    try:
        yield
    except (RuntimeError, OSError) as error:
        failure = str(error)
    failures = {rank: text for rank, text in enumerate(group.gather(step, failure)) if text is not None}
    for rank, text in failures.items():
        # Another transport would only run out of memory too.
        is_lack_of_memory = "out of memory" in text or "Cannot allocate memory" in text
        raise (CommunicationError if is_lack_of_memory else CannotShareError)(f"rank {rank}: {text}", failures)


def _host() -> str:
    """Equal for processes that can reach each other's abstract sockets, and trust each other."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = Path("/proc/self/ns/net").stat().st_ino
    except OSError:  # connecting will tell
        boot, network = socket.gethostname(), 0
    return f"{boot} {network} {os.geteuid()}"


def _allocate(stack: contextlib.ExitStack, size: int, device: torch.device) -> int:
    descriptor: int = _native.library().allocate_shareable(_native.index_of(device), size)
    stack.callback(os.close, descriptor)
    return descriptor


def _map(chunk_bytes: int, descriptors: list[int], device: torch.device) -> Tensor:
    mapped = _native.library().map_shareable(_native.index_of(device), chunk_bytes, len(descriptors), *descriptors)
    return torch.from_dlpack(mapped).view(len(descriptors), chunk_bytes)  # type: ignore[attr-defined]


def _swap_descriptors(
    stack: contextlib.ExitStack, group: Group, listener: socket.socket, names: dict[int, str], own: int
) -> list[int]:
    descriptors, ring = {group.rank: own}, list(names)
    # Round a ring, since the kernel limits how many descriptors a user may have in flight.
    listener.settimeout(group.timeout)
    for distance in range(1, len(ring)):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(group.timeout)
            connection.connect(f"\0{names[ring[(ring.index(group.rank) + distance) % len(ring)]]}")
            socket.send_fds(connection, [str(group.rank).encode()], [own])
        while len(descriptors) <= distance:
            with listener.accept()[0] as connection:
                _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if user != os.geteuid():  # anyone can connect to an abstract socket
                    continue
                connection.settimeout(group.timeout)
                sender, received, _, _ = socket.recv_fds(connection, 16, 1)
            if not received:
                raise OSError("a peer's memory did not arrive; this process may have too many open files")
            stack.callback(os.close, received[0])
            descriptors[int(sender)] = received[0]
    return [descriptors[rank] for rank in ring]
