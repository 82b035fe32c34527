"""A cluster's description, and its file."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from tercet.train.files import encoding_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_VERSION = 1
_MOST_RANKS = 256
_MOST_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Rates are one rank's, and in one direction."""

    nodes: int = 8
    ranks_per_node: int = 8
    tflops: float = 600.0
    node_gigabytes_per_s: float = 370.0
    network_gigabytes_per_s: float = 45.0
    latency_us: float = 20.0

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def __str__(self) -> str:
        return (
            f"{self.nodes} x {self.ranks_per_node} ranks, each with {self.tflops:g} TFLOP/s, "
            f"{self.node_gigabytes_per_s:g} GB/s in its node, {self.network_gigabytes_per_s:g} GB/s on the network, "
            f"and {self.latency_us:g} us a call"
        )


def read_cluster(path: Path) -> Cluster:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    try:
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES:,} bytes")
        return _cluster_of(tomllib.loads("\n".join(data.decode(encoding_of(data)).splitlines())))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read the cluster in {path}: {error}") from error


def _cluster_of(written: dict[str, Any]) -> Cluster:
    given = {name.lower().replace("-", "_"): value for name, value in written.items()}
    if len(given) < len(written):
        raise ValueError("it has one key twice, in two spellings")
    if type(version := given.pop("version", _VERSION)) is not int:
        raise ValueError(f"version must be a whole number, not {version!r}")
    if version != _VERSION:
        raise ValueError(f"it has version {version!r}, and this release reads version {_VERSION}")
    kinds = {field.name: field.type for field in dataclasses.fields(Cluster)}
    for name, value in given.items():
        if name not in kinds:
            raise ValueError(f"{name!r} is not one of {', '.join(kinds)}")
        least = 0 if name == "latency_us" else 1e-6
        if type(value) not in (int, kinds[name]) or not least <= value < 1e12:
            kind = "a whole number" if kinds[name] is int else "a number"
            raise ValueError(f"{name} must be {kind} {'above' if least else 'from'} 0, not {value!r}")
    if missing := [name for name in ("nodes", "ranks_per_node") if name not in given]:
        raise ValueError(f"it must give {' and '.join(missing)}")
    if (cluster := Cluster(**given)).ranks > _MOST_RANKS:
        raise ValueError(f"it has {cluster.ranks} ranks, and a group has at most {_MOST_RANKS}")
    return cluster
