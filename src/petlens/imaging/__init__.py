"""Resampling, measuring and rigid registration of volumes."""
