"""Training that outlives its ranks, on torchrun's agent. See docs/elastic.md. Not public."""
