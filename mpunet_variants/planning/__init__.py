"""The plan that follows from the data, the presets, and a project's own overrides."""
