"""An image against the data it claims to come from."""
