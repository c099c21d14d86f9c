"""Resampling and rigid registration of volumes."""
