"""Scores from sampled answers. Each rises with hallucination."""
