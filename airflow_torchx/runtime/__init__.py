"""The code that travels to the cluster. It needs Python 3.8 and the standard library, and nothing else."""
