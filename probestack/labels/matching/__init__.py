"""Define the rules by which the `match` labeller compares a response with a reference."""
