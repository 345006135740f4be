"""A grid, an image, a label map; reading and writing."""
