"""Declare the settings, which are frozen and are filled by flags and experiment files alike."""
