"""The model file, the cascade, fusion, post-processing and quality flags. Nothing here imports Keras."""
