"""What runs on a login node, at the far end of an SSH session."""
