"""The result types, and their dicts as terminal text or HTML."""
