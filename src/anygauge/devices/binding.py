"""Divides a machine's cores among its ranks. It only calculates; `affinity.py` acts."""

from dataclasses import dataclass

from anygauge.devices.topology import Core, format_cpus, parse_cpus
from anygauge.job.errors import InputError


@dataclass(frozen=True)
class Claim:
    """What one rank brings."""

    allowed: frozenset[int]  # the CPUs that its launcher and its cgroup leave it
    device_node: int | None = None


@dataclass(frozen=True)
class Binding:
    cpus: frozenset[int]
    threads: int
    memory_node: int | None  # None if its cores are on several
    shared: bool = False  # there were fewer cores than ranks


def divide(cores: list[Core], claims: list[Claim], quota: float | None, entries: list[str] | None) -> list[Binding]:
    """A binding for each of a machine's ranks. Those that could use the same cores get equal runs of them."""
    if entries is None:
        pools = [_nearest(cores, claim) for claim in claims]
        if any(0 < len(pool) < pools.count(pool) for pool in pools):  # a far core is better than a shared one
            pools = [_within(cores, claim.allowed) for claim in claims]
    elif len(entries) < len(claims):
        raise InputError(f"launch.bind has {len(entries)} entries, but this machine has {len(claims)} ranks.")
    else:
        pools = [_named(cores, claim, entry) for claim, entry in zip(claims, entries, strict=False)]
    bindings = []
    for rank, pool in enumerate(pools):
        sharers, place = pools.count(pool), pools[:rank].count(pool)
        shared = len(pool) < sharers
        own = pool if shared else pool[len(pool) * place // sharers : len(pool) * (place + 1) // sharers]
        threads = min(len(pool) // sharers, len(own) if quota is None else int(quota / len(claims)))
        cpus, nodes = frozenset(cpu for core in own for cpu in core.cpus), {core.node for core in own}
        bindings.append(Binding(cpus, max(1, threads), nodes.pop() if len(nodes) == 1 else None, shared))
    return bindings


def _within(cores: list[Core], cpus: frozenset[int]) -> list[Core]:
    cut = (Core(core.node, tuple(cpu for cpu in core.cpus if cpu in cpus)) for core in cores)
    return [core for core in cut if core.cpus]


def _nearest(cores: list[Core], claim: Claim) -> list[Core]:
    allowed = _within(cores, claim.allowed)
    return [core for core in allowed if core.node == claim.device_node] or allowed


def _named(cores: list[Core], claim: Claim, entry: str) -> list[Core]:
    allowed = _within(cores, claim.allowed)
    if entry.startswith("node"):
        pool = [core for core in allowed if core.node == int(entry.removeprefix("node"))]
    else:
        cpus = frozenset(parse_cpus(entry))
        pool = _within(cores, cpus) if cpus <= claim.allowed else []
    if not pool:
        nodes = ", ".join(f"node{node}" for node in sorted({core.node for core in allowed}))
        raise InputError(
            f"launch.bind names {entry}, but that rank may use only CPUs {format_cpus(claim.allowed)}, on {nodes}. "
            "Change the entry, or the launcher's own binding."
        )
    return pool
