"""A pipeline's stages together, as one runner.

Every stage takes steps and block edits in the order in which they were submitted. So the engine
may treat the blocks of a step that is still on its way as written, or give them to someone else.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from despina.errors import RequestError, SetupError
from despina.kernels import schema
from despina.kv_cache.spec import KvLayout
from despina.protocol.step import StepPlan, StepResult
from despina.runners.paged.layers import EMBEDDING, Layers
from despina.runners.pipeline.messages import BareSpan, BlockEdit, HoldWeights, Step
from despina.runners.pipeline.placement import Placement
from despina.runners.pipeline.remote import Rows, gather_stages
from despina.runners.pipeline.stage import Stage, WholeModel
from despina.runners.stored import read_graph
from despina.settings import DecoderSettings


class PipelineKv:
    """The decoder's own blocks change at once. The later stages' change with their next call."""

    def __init__(self, layout: KvLayout, first: Stage) -> None:
        self.layout = layout
        self._first = first
        self._unsent: list[BlockEdit] = []

    def copy_block(self, group: int, source: int, target: int) -> None:
        self._edit(BlockEdit("copy_block", group, (source, target)))

    def touch_block(self, group: int, block: int) -> None:
        """The later stages would do it only with their next step, which saves that step nothing."""

    def discard_block(self, group: int, block: int) -> None:
        self._edit(BlockEdit("discard_block", group, (block,)))

    def clear(self) -> None:
        self._edit(BlockEdit("clear"))

    def take_edits(self) -> list[BlockEdit]:
        edits, self._unsent = self._unsent, []
        return edits

    def _edit(self, edit: BlockEdit) -> None:
        self._first.edit([edit])
        self._unsent.append(edit)


class PipelineRunner:
    def __init__(self, settings: DecoderSettings, placement: Placement) -> None:
        """Waits until the later stages have joined, and have loaded their layers."""
        model = WholeModel(settings, placement)
        layers = Layers(read_graph(model.path).graph)
        if (most := 1 + len(layers.cuts())) < placement.num_stages:
            raise SetupError(
                f"This model's layers can be divided among at most {most} stages. Lower "
                "--pipeline-parallel-size."
            )
        self._later = gather_stages(placement, model.fingerprint)
        memories = [placement.memory_bytes, *(stage.memory_bytes for stage in self._later)]
        first, *others = shares = divide_layers(layers, memories)
        loads = [stage.assign(share) for stage, share in zip(self._later, others, strict=True)]
        self._first = Stage(model, range(EMBEDDING, first.stop))
        self._head = model.open_part(range(layers.count, layers.count + 1))
        try:
            assigned = [self._first.assigned, *(load.result() for load in loads)]
        except RequestError as error:
            raise SetupError(error.message) from error
        budget = min(each.budget_bytes for each in assigned)
        weights_bytes = sum(each.weights_bytes for each in assigned)
        self.kv = PipelineKv(KvLayout(model.groups, settings.block_size, budget), self._first)
        self.info = replace(
            self._first.runner.info,
            weights_bytes=self._head.info.weights_bytes + weights_bytes,
            takes_embeds=False,
            stage_layers=tuple(map(len, shares)),
        )

    @property
    def is_broken(self) -> bool:
        return any(stage.loss.done() for stage in self._later)

    def run(self, plan: StepPlan) -> StepResult:
        return self.submit(plan)()

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        self._check_stages()
        coming: Future[Rows] = Future()
        coming.set_result(self._first.compute(plan, {}))
        spans = list(map(BareSpan.of, plan.spans))
        step = Step.model_construct(edits=self.kv.take_edits(), spans=spans)
        for stage in self._later:
            coming = stage.step(step, coming)

        def finish() -> StepResult:
            awaited: list[Future[Any]] = [coming, *(stage.loss for stage in self._later)]
            wait(awaited, return_when=FIRST_COMPLETED)
            self._check_stages()
            rows = coming.result()
            logits = self._head.compute(StepPlan([]), rows)[schema.LOGITS]
            hidden_states = rows[schema.HIDDEN_STATES] if plan.wants_hidden_states else None
            return StepResult(logits, hidden_states)

        return finish

    def unload(self) -> None:
        self._hold_weights(False)

    def load(self) -> None:
        self._hold_weights(True)

    def portable_kv(self) -> None:
        return None

    def describe_setup(self) -> None:
        return None

    def _check_stages(self) -> None:
        for stage in self._later:
            stage.check()

    def _hold_weights(self, are_held: bool) -> None:
        call = HoldWeights(edits=self.kv.take_edits(), are_held=are_held)
        answers = [stage.hold_weights(call) for stage in self._later]
        for runner in (self._first.runner, self._head):
            (runner.load if are_held else runner.unload)()
        for answer in answers:
            answer.result()


def divide_layers(layers: Layers, memories: Sequence[int]) -> list[range]:
    """Each stage's weights follow its memory as closely as whole layers can."""
    sizes, cuts = layers.weight_bytes(), layers.cuts()
    ends = sizes[EMBEDDING] + sizes[layers.count]
    before = list(accumulate((sizes[layer] for layer in range(layers.count)), initial=ends))
    bounds = [0]
    for stage, memory in enumerate(accumulate(memories[:-1]), start=1):
        target = before[-1] * memory / sum(memories)
        # Enough cuts must be left for the stages after this one.
        usable = cuts[: len(cuts) - (len(memories) - 1 - stage)]
        misses = {cut: abs(before[cut] - target) for cut in usable if cut > bounds[-1]}
        bounds.append(min(misses, key=misses.__getitem__))
    return [range(*pair) for pair in pairwise([*bounds, layers.count])]
