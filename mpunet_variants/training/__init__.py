"""The plan, batches, losses, the loop and export."""
