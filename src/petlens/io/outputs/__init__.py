"""Output folders, written atomically and with a record of each file."""
