"""Serve a detector over HTTP, with an OpenAI-compatible API."""
