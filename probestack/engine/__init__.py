"""Generate answers in batches, and capture the model's activations as it runs."""
