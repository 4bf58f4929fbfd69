"""Choosing the tokens that a model can do without. docs/reference/tokens.md gives the method."""
