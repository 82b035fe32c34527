"""What `tercet bench` is made of. The command is public; these modules are not."""

KDA_ROWS = ("prefill", "unbounded", "train", "decode", "scaling")
KDA_IMPLEMENTATIONS = ("ours", "fla", "flash_kda", "transformers", "fla_naive")
SANDBOX_ROWS = ("start", "snapshot", "fork", "qemu", "density", "crowd", "churn")
EP_SHAPES = ("moonep", "k3", "small")
AGENT_ROWS = ("step", "growth", "recall", "footprint")
