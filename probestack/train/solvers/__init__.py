"""Fit each kind of probe, for many sites at once."""
