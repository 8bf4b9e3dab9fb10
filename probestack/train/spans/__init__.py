"""Train a span run: probes that score each token, and their fusion into a span detector."""
