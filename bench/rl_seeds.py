"""Runs the whole loop with three seeds, and RL on shuffled rewards from the first seed's fine-tuned model.

    python bench/rl_seeds.py runs/seeds

Fails unless held-out success rises by 0.15 with each seed, and by less in the control. Finished runs are kept.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from tercet.rl._loop import RL

RISE = 0.15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    first = out / "seed-0"
    runs: dict[str, list[object]] = {f"seed-{seed}": ["loop", "--seed", seed] for seed in range(3)}
    runs["control"] = [
        *("rl", first / "finetune", "--tasks", first / "tasks/train", "--heldout", first / "tasks/heldout"),
        *("--steps", RL.steps, "--learning-rate", RL.learning_rate, "--max-tokens", RL.max_tokens, "--shuffle-rewards"),
    ]
    rows, is_met = [f"{'':10}before   after  minutes"], True
    for name, arguments in runs.items():
        if not (out / name / "summary.json").exists():
            subprocess.run([sys.executable, "-m", "tercet", *map(str, arguments), "--out", out / name], check=True)
        summary = json.loads((out / name / "summary.json").read_text())
        if summary.get("rl_skipped"):
            sys.exit(f"sandboxes cannot run here: {summary['rl_skipped']}")
        if summary.get("stopped"):
            sys.exit(f"{out / name} stopped early ({summary['stopped']}); remove it, and start again")
        before, after = summary["heldout_success_before"], summary["heldout_success_after"]
        rows.append(f"{name:10}{before:6.3f}{after:8.3f}{summary['total_seconds'] / 60:9.1f}")
        is_met &= (after - before >= RISE) != (name == "control")
    print(*rows, sep="\n")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
