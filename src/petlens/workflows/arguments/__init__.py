"""What users pass to commands: files, time windows and options."""
