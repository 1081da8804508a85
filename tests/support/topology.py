"""Machines that the tests do not run on, written as Linux describes them under /sys."""

import os

from despina.machine import Topology, parse_cpus

#: Each is its NUMA nodes and its cores. Here CPU n + 8 is the hyperthread of CPU n, and the third
#: node has only memory.
TWO_SOCKETS = ["0-3,8-11", "4-7,12-15", ""], [f"{cpu},{cpu + 8}" for cpu in range(8)]
#: Two fast cores with hyperthreads, and four slow ones without.
LAPTOP = ["0-7"], ["0-1", "2-3", "4", "5", "6", "7"]
FOUR_NODES = ["0-15", "16-31", "32-47", "48-63"], [str(cpu) for cpu in range(64)]


def take_each_cpu_for_a_core(monkeypatch):
    """For tests that pin two groups. A rented machine's two CPUs are often one core's."""
    cpus = sorted(os.sched_getaffinity(0))
    topology = Topology([cpus], {cpu: cpu for cpu in cpus}, len(cpus))
    monkeypatch.setattr(Topology, "read", lambda *_, **__: topology)


def made_up_topology(root, nodes, cores):
    siblings = {cpu: core for core in cores for cpu in parse_cpus(core)}
    files = {f"node/node{number}/cpulist": cpus for number, cpus in enumerate(nodes)}
    files |= {f"cpu/cpu{cpu}/topology/thread_siblings_list": siblings[cpu] for cpu in siblings}
    for name, text in files.items():
        file = root / "sys/devices/system" / name
        file.parent.mkdir(parents=True)
        file.write_text(text + "\n")
    return Topology.read(set(siblings), root)
