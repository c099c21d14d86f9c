"""Pose tables, and the realignments of other programs."""
