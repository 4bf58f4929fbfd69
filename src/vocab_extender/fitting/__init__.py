"""Fitting new rows to the user's text, with the model frozen. docs/quality.md gives the method and its reasons."""
