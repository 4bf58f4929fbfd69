"""From a trained folder to what servers load."""
