"""Which models fit in memory together, and how they divide the KV budget.

A decoder's pool has addresses for all that it could get alone. It is promised enough for one whole
context, so that its context never changes. The rest of the budget goes to whoever is loaded.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pydantic import ByteSize

from despina.errors import in_units
from despina.machine import PROGRAMS_BYTES, default_kv_bytes, memory_limit
from despina.settings import DecoderSettings
from despina.supervisor.deployment import Deployment
from despina.supervisor.manager.profile import Profile

#: Of each further decoder or embedder, besides its weights and KV.
PROCESS_BYTES = 150 * 10**6


class Footprint(NamedTuple):
    """Of a model, with all its ranks and served versions."""

    weights_bytes: int = 0
    num_processes: int = 1
    least_kv_bytes: int = 0
    most_kv_bytes: int = 0

    @property
    def without_kv(self) -> "Footprint":
        return Footprint(self.weights_bytes, self.num_processes)


class Grant(NamedTuple):
    #: Settings: the size of the pool, and the context if other models limit it.
    changes: dict[str, int]
    footprint: Footprint
    max_model_len: int | None


def side_by_side(versions: Sequence[Grant]) -> Grant:
    """For versions that are served at once. They have the same changes, and equal shares of KV."""
    changes = dict(versions[-1].changes)
    if any("max_model_len" in each.changes for each in versions):
        changes["max_model_len"] = min(filter(None, (each.max_model_len for each in versions)))
    weights, processes, least, most = zip(*(each.footprint for each in versions), strict=True)
    count = len(versions)
    footprint = Footprint(sum(weights), sum(processes), count * max(least), count * max(most))
    return Grant(changes, footprint, versions[-1].max_model_len)


@dataclass(frozen=True)
class MemoryBudget:
    memory_bytes: int
    #: For all decoders together. None: from what the weights leave.
    kv_bytes: int | None = None
    #: The part of it that is in pools of a size of their own.
    own_pools_bytes: int = 0
    max_loaded: int | None = None
    #: Named models get contexts that let all of them be loaded at once, with these weights.
    num_sharers: int = 1
    sharers_weights_bytes: int = 0
    #: What the conversions that are under way have taken. It changes no model's context.
    converting_bytes: int = 0

    @classmethod
    def of(cls, deployment: Deployment) -> Self:
        loading = deployment.loading
        memory = min(memory_limit(), loading.max_model_memory or memory_limit())
        return cls(
            memory, deployment.kv_budget, deployment.own_pools_bytes, loading.max_loaded_models
        )

    def among(self, weights: Sequence[int], num_sharers: int) -> Self:
        """For one of several named models, of which `num_sharers` have no pool of their own."""
        return replace(
            self,
            num_sharers=max(1, min(num_sharers, self.max_loaded or num_sharers)),
            sharers_weights_bytes=sum(sorted(weights, reverse=True)[: self.max_loaded]),
        )

    def grant(self, profile: Profile, settings: DecoderSettings, num_ranks: int) -> Grant:
        weights, context = profile.weights_bytes, profile.abilities.max_model_len
        if not profile.kv_groups or not context:
            return Grant({}, Footprint(weights), context)
        own = settings.kv_cache_memory_bytes
        most = own or self._shared_bytes(weights)
        together = self._shared_bytes(max(weights, self.sharers_weights_bytes))
        promised = own or together // self.num_sharers
        layout = profile.kv_layout(settings.block_size, promised // num_ranks)
        step_tokens = profile.step_tokens
        changes: dict[str, int] = {"kv_cache_memory_bytes": ByteSize(most)}
        if not settings.max_model_len and (held := layout.max_tokens(step_tokens)) < context:
            context = held
            if promised < most and held > settings.block_size:
                changes["max_model_len"] = held
        least = own or min(most, num_ranks * layout.peak_bytes(context, step_tokens))
        footprint = Footprint(weights, num_ranks, least, most)
        return Grant(changes, footprint, context)

    def fits(self, models: Collection[Footprint], room: int | None = None) -> bool:
        """Whether they can be loaded together. `room` is what is free now, for all but their KV."""
        if (
            len(models) == 1 and not self.converting_bytes
        ):  # Its pool takes memory only as it fills.
            return self.shortage(*models) is None
        least_kv = sum(each.least_kv_bytes for each in models)
        return (
            len(models) <= (self.max_loaded or len(models))
            and least_kv <= (self.kv_bytes or least_kv)
            and _fixed_bytes(models) + least_kv <= self.memory_bytes - self.converting_bytes
            and _fixed_bytes(models) <= (room or self.memory_bytes)
        )

    def shortage(self, model: Footprint) -> str | None:
        """Why it would not fit even alone."""
        if (needed := _fixed_bytes([model])) <= self.memory_bytes:
            return None
        return (
            f"It needs {in_units(needed)} of memory before any KV cache, and the limit here is "
            f"{in_units(self.memory_bytes)}. Use a smaller model or --quantization int4."
        )

    def kv_shares(self, models: Sequence[Footprint]) -> list[int]:
        """Equal, as far as each one's least and most allow."""
        weights = sum(each.weights_bytes for each in models)
        total = self.kv_bytes or default_kv_bytes(weights, self.memory_bytes)
        if len(models) > 1 or self.converting_bytes:
            left = self.memory_bytes - self.converting_bytes - _fixed_bytes(models)
            total = min(total, max(0, left))

        def shares_at(level: int) -> list[int]:
            return [min(max(level, each.least_kv_bytes), each.most_kv_bytes) for each in models]

        num_levels = bisect_right(range(total + 1), total, key=lambda at: sum(shares_at(at)))
        return shares_at(num_levels - 1)

    def _shared_bytes(self, weights_bytes: int) -> int:
        if self.kv_bytes:
            return self.kv_bytes - self.own_pools_bytes
        return default_kv_bytes(weights_bytes, self.memory_bytes)


def _fixed_bytes(models: Collection[Footprint]) -> int:
    further_processes = max(0, sum(each.num_processes for each in models) - 1)
    weights = sum(each.weights_bytes for each in models)
    return PROGRAMS_BYTES + further_processes * PROCESS_BYTES + weights
