"""Question sets from files, folders, the hub and tables, as rows of one schema."""
