"""A trained method as a small folder, and its use on new questions."""
