"""Hold what a detection method has learnt, and score answers with it."""
