"""What a decoder reports about its load."""

import math
import time

from despina.engine.trace import chrome_trace
from despina.protocol.replies import Inspection, SessionUse, Status, session_prefix
from despina.serving.model import Model

# They can hold prompt text.
_PRIVATE_SETTINGS = {"task_prompts", "chat_template", "default_chat_template_kwargs"}


def status(model: Model, num_requests: int, is_healthy: bool, is_sleeping: bool) -> Status:
    """Safe beside a running step: it reads only counters and a copy of one list."""
    engine, max_num_seqs = model.engine, model.settings.max_num_seqs
    kv_cache, running = engine.kv_cache, engine.scheduler.running.copy()
    num_running = len({sequence.request for sequence in running})
    pool, layout = kv_cache.pool, kv_cache.layout
    # Whatever the groups, sizes are given in blocks of all the attention layers.
    unit, sizes = layout.block_bytes, [group.block_bytes for group in layout.groups]
    used_bytes = pool.held_bytes + pool.reserved_bytes - kv_cache.pins.num_bytes
    idle_bytes = [size * pool.num_idle(group) for group, size in enumerate(sizes)]
    num_tiles = sum(each.num_runs for each in model.media.towers.values()) if model.media else 0
    return Status(
        kind="status",
        healthy=is_healthy,
        is_sleeping=is_sleeping,
        num_running=num_running,
        num_waiting=max(0, num_requests - num_running),
        num_sessions=len(kv_cache.sessions),
        num_blocks=math.ceil(layout.budget_bytes / unit),
        num_used_blocks=math.ceil(used_bytes / unit),
        num_cached_blocks=sum(idle_bytes) // unit,
        num_pinned_blocks=math.ceil(kv_cache.pins.num_bytes / unit),
        block_size=layout.block_size,
        block_bytes=unit,
        state_bytes=pool.num_held[-1] * sizes[-1] if layout.is_recurrent else 0,
        snapshot_bytes=idle_bytes[-1] if layout.is_recurrent else 0,
        tokens_per_second=engine.token_rate.per_second(time.monotonic()),
        batch_utilization=min(1.0, len(running) / max_num_seqs),
        totals=engine.totals.model_copy(update={"encoded_tiles": num_tiles}),
    )


def inspection(model: Model) -> Inspection:
    """For the engine's own thread."""
    steps = model.engine.recent_steps
    return Inspection(
        kind="inspection",
        settings=model.settings.model_dump(mode="json", exclude=_PRIVATE_SETTINGS),
        sessions=[
            SessionUse(id_prefix=session_prefix(name), num_blocks=size)
            for name, size in model.engine.kv_cache.sessions.sizes().items()
        ],
        trace=chrome_trace(steps, steps[0].started_at if steps else 0),
    )
