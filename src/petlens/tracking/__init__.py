"""Head pose over time."""
