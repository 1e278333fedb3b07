"""Submitted jobs: the handle on one, and the watcher that follows many."""
