"""Reading text out of datasets, and writing ids back."""
