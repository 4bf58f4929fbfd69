"""Plumbing that knows nothing of vocabularies, and the private names of other libraries."""
