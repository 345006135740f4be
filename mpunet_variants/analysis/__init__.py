"""Scores of predictions, and statistics on them."""
