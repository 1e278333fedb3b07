"""The variables by which a replica finds the hosts of each role."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

#: Every replica is sent every list, and Linux limits a variable to 128 KiB.
MAX_REPLICAS = 1024


def host_variables(replicas: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return ``TORCHX_HOSTS_ROLE`` for each role, given each replica's role and address.

    Roles whose names would give the same variable get none, so that no program is sent to the wrong hosts.
    """
    addresses: dict[str, list[str]] = {}
    for role, address in replicas:
        addresses.setdefault(role, []).append(address)
    names = {role: "TORCHX_HOSTS_" + re.sub(r"[^A-Z0-9]", "_", role.upper()) for role in addresses}
    uses = Counter(names.values())
    return {
        names[role]: ",".join(hosts)
        for role, hosts in addresses.items()
        if uses[names[role]] == 1 and len(hosts) <= MAX_REPLICAS
    }
