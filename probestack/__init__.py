"""Detect hallucinations from inside a language model."""
