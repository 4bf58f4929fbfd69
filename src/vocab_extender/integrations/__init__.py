"""The Trainer callback."""
