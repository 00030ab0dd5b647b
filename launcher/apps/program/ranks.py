"""The environment variables that tell each process of a program which rank it is."""

import os
from collections.abc import Collection

from launcher.config.hardware import Resources
from launcher.workers.allocation import visible_gpus
from launcher.workers.process_group import ProcessGroup

Environment = dict[str, str]

# Lightning takes any of these to mean that someone else starts its other ranks, and waits for them.
LIGHTNING_WAITS_AT = ("LOCAL_RANK", "SLURM_NTASKS")


def rank_environments(
    resources: Resources, process_group: ProcessGroup, left_out: Collection[str] = ()
) -> dict[int, Environment]:
    """The whole environment of each process to start here, by rank.

    In a job or under MPI this worker is one host. Otherwise it plays them all.
    """
    (address, port), place = process_group.rendezvous_address(), process_group.local_rank()
    is_one_host = process_group.size > 1
    hosts = [(process_group.rank, place)] if is_one_host else enumerate(range(resources.hosts))
    per_host, environments = resources.processes_per_host or 1, {}
    # A lone process finds its GPU by a LOCAL_RANK that counts the hosts on this machine.
    counts_hosts = resources.processes_per_host is None and "LOCAL_RANK" not in left_out
    for host, place in hosts:
        shared = {**os.environ, "MASTER_ADDR": address, "MASTER_PORT": str(port)}
        shared |= _for_torchrun(resources.hosts, host, address, port)
        shared |= {} if counts_hosts else _own_gpus(resources, place)
        for index in range(per_host):
            rank, world_size = host * per_host + index, resources.hosts * per_host
            numbers = {"RANK": rank, "LOCAL_RANK": place if counts_hosts else index}
            numbers |= {"WORLD_SIZE": world_size, "NODE_RANK": host}
            if resources.processes_per_host:
                numbers["LOCAL_WORLD_SIZE"] = per_host
            if resources.processes_per_host and "SLURM_NTASKS" in os.environ:  # as srun sets them
                numbers |= {"SLURM_PROCID": rank, "SLURM_LOCALID": index, "SLURM_NODEID": host}
                numbers |= {"SLURM_NTASKS": world_size, "SLURM_NTASKS_PER_NODE": per_host}
                numbers |= {"SLURM_NPROCS": world_size, "SLURM_NNODES": resources.hosts}
            variables = shared | _threads(per_host) | {k: str(x) for k, x in numbers.items()}
            environments[rank] = {k: x for k, x in variables.items() if k not in left_out}
    return environments


def _for_torchrun(hosts: int, host: int, address: str, port: int) -> Environment:
    """torchrun takes the defaults of its flags from these."""
    values = {"NNODES": hosts, "NODE_RANK": host, "MASTER_ADDR": address, "MASTER_PORT": port}
    return {f"PET_{name}": str(value) for name, value in values.items()}


def _own_gpus(resources: Resources, place: int) -> Environment:
    """Hosts that share a machine each see only their own GPUs, so LOCAL_RANK names one."""
    count = resources.devices_per_host
    gpus = visible_gpus() if resources.devices == "gpu" and resources.hosts > 1 else []
    own = gpus[place * count : (place + 1) * count]
    return {"CUDA_VISIBLE_DEVICES": ",".join(own)} if len(own) == count > 0 else {}


def _threads(processes: int) -> Environment:
    """Each of several processes would otherwise start a thread for every core."""
    if processes == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    return {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // processes, 1))}
