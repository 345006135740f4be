"""Whole jobs: projects, training and prediction batches."""
