"""The worker's side of copying inputs and outputs: object stores and its own disk, through fsspec."""
