"""A result's dict as terminal text or HTML."""
