"""Trains the default model from one seed with our kernels and with the float32 reference, and compares the losses.

Only the KDA operator differs: weights, batches and the precision of the other layers are the same. The exit status is 1
if the curves do not match.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from tercet.kda import reference
from tercet.machine import device_name
from tercet.model.delta_attention import DeltaAttention
from tercet.train.corpus import Corpus, write_corpus
from tercet.train.documents import standard_library_documents
from tercet.train.loop import Trainer
from tercet.train.placement import place
from tercet.train.plot import plot_losses
from tercet.train.pretraining import CONTEXT
from tercet.train.ranks import Ranks
from tercet.train.settings import DEFAULT_MODEL, Settings
from tercet.train.tokenizer import ByteTokenizer, Control

MATCHING_MEAN_DIFFERENCE = 0.01  # relative to the reference's loss at the same step


def curve(corpus: Corpus, device: torch.device, steps: int, seed: int, use_reference: bool) -> list[float]:
    end_of_text = ByteTokenizer().control(Control.END_OF_TEXT)
    trainer = Trainer(DEFAULT_MODEL, corpus, end_of_text, Settings(steps=steps, seed=seed), device, Ranks())
    for layer in trainer.model.modules():
        if use_reference and isinstance(layer, DeltaAttention):
            layer.chunk_kernel = reference.chunked_kda
    start = time.perf_counter()
    losses = [trainer.step().loss for _ in range(steps)]
    print(
        f"{'reference' if use_reference else 'ours':<10} first loss {losses[0]:.5f}, "
        f"mean of the last 20 {statistics.mean(losses[-20:]):.5f} nats, {time.perf_counter() - start:.1f} s",
        flush=True,
    )
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--plot", type=Path, default=Path("runs/loss_curves.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    device = place(arguments.device)
    print(f"{device_name(device)}; PyTorch {torch.__version__}; {arguments.steps} steps, seed {arguments.seed}")
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder), standard_library_documents(), lambda _: ByteTokenizer())
        corpus = Corpus(Path(folder), CONTEXT)
        ours = curve(corpus, device, arguments.steps, arguments.seed, use_reference=False)
        expected = curve(corpus, device, arguments.steps, arguments.seed, use_reference=True)

    differences = [abs(a - b) / b for a, b in zip(ours, expected, strict=True)]
    mean = statistics.mean(differences)
    match = mean <= MATCHING_MEAN_DIFFERENCE
    print(f"relative difference at a step: mean {mean:.1e}, largest {max(differences):.1e}")
    print(
        f"the curves {'match' if match else 'DO NOT match'} (the limit of the mean is {MATCHING_MEAN_DIFFERENCE:.0e})"
    )
    plot_losses(arguments.plot, device_name(device), {"Tercet's kernels": ours, "float32 reference": expected}, {})
    print(f"wrote {arguments.plot}")
    return 0 if match else 1


if __name__ == "__main__":
    sys.exit(main())
