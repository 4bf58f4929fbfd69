"""From what a scan found to the tokens to add. Imports no torch."""
