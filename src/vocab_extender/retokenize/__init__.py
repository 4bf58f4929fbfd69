"""Datasets that hold ids: making those ids, and rebuilding them when they go stale."""
