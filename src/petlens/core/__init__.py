"""Values with units, and no input or output."""
