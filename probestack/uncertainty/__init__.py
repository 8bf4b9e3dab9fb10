"""Compute uncertainty scores from sampled answers. Each rises with hallucination."""
