"""Running one replica on its host: its command and environment, its output, its result, and why it failed."""
