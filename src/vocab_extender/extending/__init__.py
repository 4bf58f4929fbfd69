"""The one path that every way in takes: prepare a change, stage it, commit it and report it."""
