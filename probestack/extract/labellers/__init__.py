"""Labellers: they compare a response with its references and say whether it is hallucinated."""
