"""Decide which answers are hallucinated, and store those verdicts as label sets."""
