"""Scores of predictions, cartilage measures, and statistics."""
