"""Linear maps with exact adjoints, and the grids of lines that they work on. They hold geometry, not physics."""
