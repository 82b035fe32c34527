"""Reads a sharded checkpoint without trusting it: its index is a pickle, and its shards have no checksums."""

import pickle
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from tercet.train import files
from tercet.train.ranks import Ranks

_VERSION = 1
_INDEX = ".metadata"
_CHECKSUM = ".crc32.json"
_RECORDS = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def write_checksums(folder: Path, ranks: Ranks) -> None:
    """Of this rank's share of the files."""
    for path in _own_share(folder, ranks):
        files.write_versioned(path.with_suffix(_CHECKSUM), _VERSION, {"crc32": _crc32(path)})


class ShardReader(FileSystemReader):
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        super().__init__(folder)
        self._folder, self._ranks = folder, ranks
        try:
            with (folder / _INDEX).open("rb") as file:
                self._index: Metadata = _RecordUnpickler(file).load()
            # PyTorch reads tensors without running code, but would unpickle anything else.
            if any(type(entry) is not TensorStorageMetadata for entry in self._index.state_dict_metadata.values()):
                raise pickle.UnpicklingError("it lists something other than a tensor")
        except Exception as error:  # a damaged pickle can raise nearly any
            raise OSError(f"cannot read {folder / _INDEX}: {error}") from error

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._index

    def read_data(self, *arguments: Any, **options: Any) -> Any:
        """A failure here reaches every rank. The first release wrote no checksums."""
        for path in _own_share(self._folder, self._ranks):
            stored = path.with_suffix(_CHECKSUM)
            if stored.exists() and files.read_versioned(stored, _VERSION, "crc32")["crc32"] != _crc32(path):
                raise ValueError(f"{path.name} is damaged: it fails its checksum")
        return super().read_data(*arguments, **options)


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a checkpoint's index")
        return super().find_class(module, name)


def _own_share(folder: Path, ranks: Ranks) -> list[Path]:
    return sorted(folder.glob("*.distcp"))[ranks.rank :: ranks.size]


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value
