"""Fitting new rows to the text, with the model frozen. docs/reference/models.md gives the method."""
