"""One HTML file that holds its evaluations, charts and scripts, and loads nothing."""
