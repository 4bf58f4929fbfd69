"""From new tokens to embedding rows. Imports no datasets."""
