"""What commands return, and how it is saved and loaded."""
