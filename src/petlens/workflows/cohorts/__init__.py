"""Running the scans of a BIDS dataset, and publishing their results."""
