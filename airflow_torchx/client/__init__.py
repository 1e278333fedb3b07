"""Submitting, following and cancelling jobs on any cluster."""
