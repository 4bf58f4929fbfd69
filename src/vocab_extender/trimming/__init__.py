"""Choosing the tokens that a model can do without. docs/trim.md gives the method."""
