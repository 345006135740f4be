"""The training pipeline: batches, the loop, checkpoints, and fitting the fusion."""
