"""Whether a saved folder gives the same ids wherever it is loaded, and has a row for each."""
