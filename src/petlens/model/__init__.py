"""What a scan is expected to count, and its Poisson likelihood. Start at `system.py`."""
