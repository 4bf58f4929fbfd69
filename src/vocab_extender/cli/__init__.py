"""The vocab-extender command."""
