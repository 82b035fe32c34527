"""Text as byte tokens, split into a part to train on and a part to hold out."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

END_OF_TEXT = 0xFF  # never occurs in UTF-8
MIN_BYTES = 100

_STRETCHES = 64
_MIN_STRETCH_BYTES = 1 << 14
_HELD_OUT_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Corpus:
    training: Tensor  # uint8
    held_out: Tensor  # uint8

    @classmethod
    def from_documents(cls, documents: Iterable[str]) -> "Corpus":
        data = bytearray()
        count = 0
        for document in documents:
            if document.strip():
                data.append(END_OF_TEXT)
                data += document.encode(errors="replace")  # JSON can spell half of a surrogate pair
                count += 1
        if len(data) - count < MIN_BYTES:
            raise ValueError(f"the data holds {len(data) - count} bytes of text; training needs at least {MIN_BYTES}")
        # The end of each stretch is held out, so that the held-out text samples the whole, whatever its order.
        stretch_count = min(_STRETCHES, max(1, len(data) // _MIN_STRETCH_BYTES))
        stretches = torch.frombuffer(data, dtype=torch.uint8).tensor_split(stretch_count)
        cut = len(stretches[0]) - int(len(stretches[0]) * _HELD_OUT_SHARE)
        return cls(torch.cat([s[:cut] for s in stretches]), torch.cat([s[cut:] for s in stretches]))

    def training_windows(self, count: int, context: int, generator: torch.Generator) -> Tensor:
        """Random windows [count, context + 1], shorter if the text is."""
        windows = self.training.unfold(0, min(context + 1, len(self.training)), 1)
        return windows[torch.randint(len(windows), (count,), generator=generator)].long()

    def held_out_windows(self, limit: int, context: int) -> Tensor:
        """At most `limit` evenly spread windows, whose targets do not overlap."""
        windows = self.held_out.unfold(0, min(context + 1, len(self.held_out)), context)
        return windows[torch.linspace(0, len(windows) - 1, min(limit, len(windows))).round().long()].long()

    def frequency_bits_per_byte(self, windows: Tensor) -> float:
        """The loss on `windows` of a model that knows only how often each byte occurs in the training text."""
        counts = torch.bincount(self.training, minlength=256).double() + 1
        return float(-(counts / counts.sum()).log2()[windows[:, 1:]].mean())
