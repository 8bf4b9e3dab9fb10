"""Export a trained method as a small folder, and use it on new questions."""
