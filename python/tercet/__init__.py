"""Infrastructure for training long-context, sparse, agentic models."""

__version__ = "0.1.0"
