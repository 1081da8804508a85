"""vLLM's sleep mode: the decoder stays loaded, but gives back its weights and its KV pool.

All of it runs on the engine's thread.
"""

import time
from collections.abc import Callable

from despina.engine.draft_model import DraftModel
from despina.errors import ErrorCode, RequestError, SetupError, as_request_error, asleep
from despina.machine import release_free_memory
from despina.protocol.calls import Sleep, WakeUp
from despina.serving.engines import task_request
from despina.serving.kv_transfer.leases import Leases
from despina.serving.loop import EngineLoop
from despina.serving.model import Model

Answer = Callable[[RequestError | None], None]

_ALARM = "sleep"
_POLL_SECONDS = 0.05
_PARTS = frozenset({"weights", "kv_cache"})


class SleepMode:
    def __init__(self, model: Model, loop: EngineLoop, leases: Leases) -> None:
        self._model = model
        self._loop = loop
        self._leases = leases
        self._draft_model = model.drafter if isinstance(model.drafter, DraftModel) else None
        self._runners = [model.runner, *([self._draft_model.runner] if self._draft_model else [])]
        #: Those of the parts that are given back now.
        self._absent: set[str] = set()
        #: Answers the call that waits for requests to end.
        self._waiting: Answer | None = None

    def serve(self, call: Sleep | WakeUp, answer: Answer) -> None:
        if not self._model.settings.enable_sleep_mode:
            message = "The decoder was started without --enable-sleep-mode."
            answer(RequestError(ErrorCode.CONFLICT, message))
            return
        if self._waiting:
            self._loop.clear_alarm(_ALARM)
            self._waiting(RequestError(ErrorCode.CONFLICT, "A later call has replaced this one."))
        self._attempt(call, answer)

    def _attempt(self, call: Sleep | WakeUp, answer: Answer) -> None:
        self._waiting = None
        try:
            if isinstance(call, WakeUp):
                self._wake_up(call)
            elif not self._sleep(call):
                self._waiting, due = answer, time.monotonic() + _POLL_SECONDS
                self._loop.set_alarm(_ALARM, due, lambda: self._attempt(call, answer))
                return
        except SetupError as error:
            answer(RequestError(ErrorCode.UNAVAILABLE, f"The model cannot wake up. {error}"))
        except Exception as error:
            answer(as_request_error(error))
        else:
            answer(None)

    def _sleep(self, call: Sleep) -> bool:
        """False while it has to wait for requests to end."""
        loop = self._loop
        loop.refusal = asleep()
        if call.mode == "wait" and loop.requests and not loop.is_paused:
            return False
        if call.mode == "abort":
            for state in list(loop.requests.values()):
                loop.fail(state, loop.refusal)
        self._leases.end_all()
        loop.is_paused = True
        if call.level:
            self._give_back_memory()
        return True

    def _give_back_memory(self) -> None:
        engine = self._model.engine
        engine.scheduler.preempt_all()
        engine.kv_cache.save()
        engine.kv_cache.clear()
        if self._draft_model:
            self._draft_model.clear()
        for runner in self._runners:
            runner.unload()
        self._absent = set(_PARTS)
        release_free_memory()

    def _wake_up(self, call: WakeUp) -> None:
        woken = self._absent.intersection(call.tags or _PARTS)
        if "weights" in woken:
            for runner in self._runners:
                runner.load()
        if "kv_cache" in woken:
            for task_id, prefixes in self._model.task_prefixes.items():
                for prefix in filter(None, prefixes):
                    self._model.engine.submit(task_request(task_id, prefix))
        self._absent -= woken
        if not self._absent:
            self._loop.refusal, self._loop.is_paused = None, False
            self._model.engine.is_blocked = False
