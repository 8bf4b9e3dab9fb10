"""The on-disk format: writing, reading, querying and verifying. See docs/format.md."""
