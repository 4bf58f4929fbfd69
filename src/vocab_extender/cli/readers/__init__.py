"""Reading the files that the command is given."""
