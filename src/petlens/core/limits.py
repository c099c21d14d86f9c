"""The largest inputs accepted. Each is checked before memory is spent on the input."""

HEADER_BYTES = 1 << 20
TABLE_BYTES = 64 << 20
IMAGE_VOXELS = 512**3
IMAGE_EXTENT_MM = 2500.0
SERIES_VOXELS = 1 << 30
REGIONS = 4000
DETECTORS = 1_000_000
FRAMES = 50_000
DURATION_S = 12 * 3600
