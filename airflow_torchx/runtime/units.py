"""The units of memory, in which TorchX, Slurm and LSF all take G to mean 1024 M."""

_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


def megabytes_in(unit: str) -> float:
    """Return the size of a unit such as ``g`` or ``GB``. No unit means megabytes."""
    return _MEGABYTES[unit[:1].upper() or "M"]
