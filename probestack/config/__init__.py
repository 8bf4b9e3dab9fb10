"""Frozen, documented settings, filled by flags and by experiment files alike."""
