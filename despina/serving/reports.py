"""What a decoder reports about its load."""

import time

from despina.engine.trace import chrome_trace
from despina.protocol.replies import Inspection, SessionUse, Status, session_prefix
from despina.serving.model import Model

# They can hold prompt text.
_PRIVATE_SETTINGS = {"task_prompts", "chat_template", "default_chat_template_kwargs"}


def status(model: Model, num_jobs: int, is_healthy: bool) -> Status:
    """Safe beside a running step: it reads only counters and a copy of one list."""
    engine, max_num_seqs = model.engine, model.settings.max_num_seqs
    blocks, running = engine.blocks, engine.scheduler.running.copy()
    num_running = len({sequence.request for sequence in running})
    return Status(
        kind="status",
        healthy=is_healthy,
        num_running=num_running,
        num_waiting=max(0, num_jobs - num_running),
        num_sessions=blocks.num_sessions,
        num_blocks=blocks.pool.num_blocks,
        num_used_blocks=blocks.pool.num_held - blocks.num_pinned_blocks,
        num_cached_blocks=blocks.pool.num_idle,
        num_pinned_blocks=blocks.num_pinned_blocks,
        block_size=blocks.block_size,
        block_bytes=model.runner_info.block_bytes,
        tokens_per_second=engine.token_rate.per_second(time.monotonic()),
        batch_utilization=min(1.0, len(running) / max_num_seqs),
        totals=engine.totals.model_copy(),
    )


def inspection(model: Model) -> Inspection:
    """For the engine's own thread."""
    steps = model.engine.recent_steps
    return Inspection(
        kind="inspection",
        settings=model.settings.model_dump(mode="json", exclude=_PRIVATE_SETTINGS),
        sessions=[
            SessionUse(id_prefix=session_prefix(name), num_blocks=size)
            for name, size in model.engine.blocks.session_sizes().items()
        ],
        trace=chrome_trace(steps, steps[0].started_at if steps else 0),
    )
