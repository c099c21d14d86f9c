"""Images from events, each moved by its own pose."""
