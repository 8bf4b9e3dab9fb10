"""Questions to prompts, decoding with capture, and labels."""
