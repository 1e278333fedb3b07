"""Plain values and pure decisions."""
