"""Divides a machine's CPUs and a model's KV budget among ranks: decoders, or pipeline stages."""

import os

from pydantic import ByteSize

from despina.errors import UsageError, quoted
from despina.machine import Topology, default_kv_bytes, parse_cpus, spell_cpus
from despina.protocol.tensors import rank_name
from despina.settings import DecoderSettings
from despina.supervisor.deployment import ModelSpec
from despina.supervisor.settings import Scaling


def rank_settings(
    decoder: DecoderSettings,
    scaling: Scaling,
    topology: Topology | None = None,
) -> list[DecoderSettings]:
    """The settings of each rank of a model. A lone, unbound decoder keeps its own."""
    allowed = os.sched_getaffinity(0)
    chosen = parse_cpus(decoder.cpus or "") or allowed
    if not chosen <= allowed:
        raise UsageError(
            f"--cpus is {decoder.cpus}, but Despina may use only {spell_cpus(allowed)}."
        )
    if not scaling.binds_ranks:
        return [decoder]
    size, topology = scaling.num_ranks, topology or Topology.read(chosen)
    shares = topology.divide(size, by_node=scaling.numa_bind)
    most_threads = min(topology.num_usable // size, *map(len, shares))
    if most_threads < (decoder.threads or 1):
        flag = (
            "--data-parallel-size" if scaling.data_parallel_size > 1 else "--pipeline-parallel-size"
        )
        raise UsageError(
            f"Each of {size} ranks needs a CPU for each of its threads ({decoder.threads or 1}), "
            f"but can have only {most_threads}. Lower {flag} or --threads."
        )
    budget = decoder.kv_cache_memory_bytes or default_kv_bytes(0)
    shared = {
        "threads": decoder.threads or min(most_threads, *map(topology.count_cores, shares)),
        "kv_cache_memory_bytes": ByteSize(max(1, budget // size)),
    }
    is_cache_chosen = "packed_cache_size" in decoder.model_fields_set
    if scaling.numa_bind and len(topology.nodes) > 1 and not is_cache_chosen:
        # The pages of a shared file lie in one node, and the other nodes would read them slowly.
        shared["packed_cache_size"] = 0
    return [decoder.model_copy(update={**shared, "cpus": spell_cpus(share)}) for share in shares]


def check_ranks(models: list[ModelSpec], scaling: Scaling) -> None:
    """Refuses now what would fail after the conversion."""
    owners = {model.triton_name: model.id for model in models}
    for model in models:
        rank_settings(model.decoder, scaling)
        for rank in range(1, scaling.data_parallel_size):
            if (name := rank_name(model.id, rank)) in owners:
                raise UsageError(
                    f"{quoted(owners[name])} and a rank of {quoted(model.id)} would both be {name} "
                    "in Triton. Give one of them another id."
                )
