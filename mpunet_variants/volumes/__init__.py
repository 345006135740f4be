"""A grid, an image, a label map; padding and intensity normalisation."""
