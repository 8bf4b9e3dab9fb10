"""Build the report: one HTML file that holds its tables, charts and scripts, and loads nothing."""
