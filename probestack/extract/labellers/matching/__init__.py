"""The rules behind the `match` labeller."""
