"""Evaluate the runs that predict a target, instead of detecting hallucinations."""
