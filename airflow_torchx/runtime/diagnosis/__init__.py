"""Reading why a program failed from what it printed. ``replica.cause`` puts these parts together."""
