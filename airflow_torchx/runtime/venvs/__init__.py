"""The virtual environments that hold a job's ``requirements``."""
