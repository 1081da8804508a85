"""Lets a decoder's KV pool grow and shrink, as other models come and go."""

import time

from despina.serving.checks import beam_width
from despina.serving.loop import EngineLoop
from despina.serving.model import Model

_ALARM = "kv budget"
_RETRY_SECONDS = 0.1


def follow_kv_budget(model: Model, loop: EngineLoop, num_bytes: int) -> None:
    """On the engine's thread. It takes no block from a request, and so may shrink by stages."""
    kv_cache = model.engine.kv_cache
    whole_context = kv_cache.pins.num_bytes + kv_cache.peak_bytes(model.description.max_model_len)
    wanted = max(num_bytes, whole_context)
    in_use = kv_cache.pool.held_bytes + kv_cache.pool.reserved_bytes
    # Beams were accepted because all of them fit at once.
    if any(beam_width(each.asked.options) for each in loop.requests.copy().values()):
        in_use = kv_cache.layout.budget_bytes
    kv_cache.resize(max(wanted, in_use))
    model.engine.is_blocked = False
    loop.clear_alarm(_ALARM)
    if in_use > wanted:
        due = time.monotonic() + _RETRY_SECONDS
        loop.set_alarm(_ALARM, due, lambda: follow_kv_budget(model, loop, num_bytes))
