"""Find the unsupported spans of long answers, from a score for each of their tokens."""
