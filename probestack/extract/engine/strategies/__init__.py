"""Ways to choose an answer's tokens, each a few overrides of greedy decoding."""
