"""Find, load and prompt a language model."""
