"""The `math` labeller: find a solution's final expression, and compare it with the reference."""
