"""What runs inside an LSF job."""
