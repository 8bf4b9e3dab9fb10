"""Read question sets from files, folders, the hub and tables into rows of one schema."""
