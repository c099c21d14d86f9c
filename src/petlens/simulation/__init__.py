"""A synthetic head and a quick scanner."""
