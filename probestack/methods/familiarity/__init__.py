"""Describe the rows that a detector has learnt from, to tell when new ones are unlike them."""
