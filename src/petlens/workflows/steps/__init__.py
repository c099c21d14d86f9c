"""Parts of the work that commands share."""
