"""Write, read, query and verify stores. The format is described in docs/format.md."""
