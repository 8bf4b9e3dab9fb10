"""The two ways to run a model: packed, with our attention, and stock, as transformers does."""
