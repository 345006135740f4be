"""The model file, the runtime, the region search and fusion. Nothing here imports Keras."""
