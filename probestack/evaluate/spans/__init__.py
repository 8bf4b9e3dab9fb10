"""Evaluate the runs that find unsupported spans in long answers."""
