"""One module per file format. Foreign conventions end here."""
