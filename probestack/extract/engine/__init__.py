"""Batched decoding with capture. It imports only torch, transformers and numpy."""
