"""Volume, area and thickness of cartilage, and their change over visits."""
