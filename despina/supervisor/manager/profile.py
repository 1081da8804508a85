"""What a converted model needs and can do, read from its files without loading it."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError

import despina
from despina.convert.repository import Prepared, PreparedModel
from despina.formats.manifest import GRAPH_FILE, HEAD_FILE, companion_folder
from despina.formats.speech import SPEECH_FOLDER
from despina.formats.vision import AUDIO_FOLDER
from despina.kv_cache.spec import FullAttention, Group, KvLayout, Recurrent, SlidingWindow
from despina.machine import cache_dir
from despina.protocol.catalogue import Abilities
from despina.settings import DecoderSettings
from despina.sources.files import digest, files_under

#: The settings that change a profile.
_SETTINGS = {
    *("runner", "kv_cache_dtype", "block_size", "max_model_len", "limit_mm_per_prompt"),
    *("reasoning_parser", "pooler_config", "spec_model", "spec_method", "max_num_batched_tokens"),
}
_MAX_REMEMBERED = 1024


class KvGroup(BaseModel):
    """A `Group`, as JSON can hold it."""

    block_bytes: int
    window: int | None = None
    is_recurrent: bool = False

    @property
    def group(self) -> Group:
        attention = SlidingWindow(self.window) if self.window else FullAttention()
        return Group(Recurrent() if self.is_recurrent else attention, self.block_bytes)


class Profile(BaseModel):
    #: Its context is as long as the settings allow, whatever the KV budget.
    abilities: Abilities
    weights_bytes: int
    #: The part of them that can be read from disk as it is needed.
    evictable_bytes: int = 0
    kv_groups: list[KvGroup] = []
    #: The most that a sequence computes in a step, which a sliding window must have room for.
    step_tokens: int = 1
    disk_bytes: int = 0
    digest: str = ""
    modified_at: datetime = datetime.fromtimestamp(0, UTC)

    def kv_layout(self, block_size: int, budget_bytes: int) -> KvLayout:
        return KvLayout(tuple(each.group for each in self.kv_groups), block_size, budget_bytes)


def profile_of(prepared: Prepared, settings: DecoderSettings) -> Profile:
    """Reading a graph and a tokenizer takes a second or two, so the result is remembered."""
    files = [file for folder in _folders(prepared) for file in files_under(folder)]
    stats = {str(file): file.stat() for file in sorted(files) if file.suffix != ".pyc"}
    state = [(name, each.st_size, each.st_mtime_ns) for name, each in stats.items()]
    form = despina.__version__, [*Profile.model_fields, *Abilities.model_fields]
    key = digest([state, settings.model_dump_json(include=_SETTINGS), form])
    path = cache_dir() / "profiles" / f"{key}.json"
    # A template may be a file, which the key does not cover.
    if settings.chat_template is None:
        with suppress(OSError, ValidationError):
            return Profile.model_validate_json(path.read_bytes())
    profile = _read(prepared, settings)
    profile.disk_bytes = sum(each.st_size for each in stats.values())
    profile.digest = hashlib.sha256(ascii(state).encode()).hexdigest()
    profile.modified_at = datetime.fromtimestamp(max(s.st_mtime for s in stats.values()), UTC)
    if settings.chat_template is None:
        with suppress(OSError):  # A read-only cache only makes the next start slower.
            _remember(path, profile)
    return profile


def _folders(prepared: Prepared) -> list[Path]:
    return [prepared.folder, *(companion_folder(prepared.folder, c) for c in prepared.companions)]


def _remember(path: Path, profile: Profile) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(profile.model_dump_json(), encoding="utf-8")
    by_age = sorted(path.parent.iterdir(), key=lambda each: each.stat().st_mtime)
    for old in by_age[:-_MAX_REMEMBERED]:
        old.unlink()


def _read(prepared: Prepared, settings: DecoderSettings) -> Profile:
    # These bring in NumPy, which the supervisor's own process does without.
    from despina.embedding.encoder import configured_form
    from despina.engine.scheduler import StepLimits
    from despina.runners import kv_groups
    from despina.runners.census import count_parameters
    from despina.runners.paged.head import find_head
    from despina.runners.stored import evictable_bytes, read_graph, weight_sizes
    from despina.serving.model import open_text

    folders = _folders(prepared)
    folders += [each / inner for each in folders for inner in (SPEECH_FOLDER, AUDIO_FOLDER)]
    own = {folder / GRAPH_FILE for folder in folders}
    if settings.spec_model and not Path(settings.spec_model, HEAD_FILE).exists():
        folders += _folders(PreparedModel.open(Path(settings.spec_model)))
    paths = [folder / GRAPH_FILE for folder in folders]
    if isinstance(prepared, PreparedModel):
        paths += filter(None, [find_head(prepared.manifest.graph_path(prepared.folder), settings)])
    abilities = Abilities(task=prepared.manifest.task, quantization=prepared.quantization)
    profile = Profile(abilities=abilities, weights_bytes=0)
    for path in filter(Path.is_file, paths):
        model = read_graph(path)
        abilities.num_parameters += count_parameters(model.graph) if path in own else 0
        profile.weights_bytes += sum(weight_sizes(model.graph).values())
        profile.evictable_bytes += evictable_bytes(model.graph)
    if not isinstance(prepared, PreparedModel):
        form = configured_form(prepared.encoder_folder, settings)
        abilities.model_type, abilities.max_model_len = form.model_type, form.context_length
        abilities.dimensions = form.vector_length
        return profile

    manifest = prepared.manifest
    text = open_text(prepared.folder, manifest, settings)
    abilities.model_type = manifest.model_type
    abilities.max_model_len = settings.max_model_len or manifest.context_length
    abilities.has_chat_template = text.has_chat_template
    abilities.can_think, abilities.can_infill = text.can_think, text.can_infill
    if manifest.vision and settings.runner in ("auto", "paged"):
        abilities.max_images, abilities.can_hear = settings.max_images, bool(manifest.vision.audio)
    profile.step_tokens = StepLimits(1, settings.max_num_batched_tokens, 0).max_span_tokens
    if manifest.vision:
        profile.step_tokens = max(profile.step_tokens, manifest.vision.max_joint_tokens)
    profile.kv_groups = [
        KvGroup(
            block_bytes=size,
            window=spec.window if isinstance(spec, SlidingWindow) else None,
            is_recurrent=isinstance(spec, Recurrent),
        )
        for spec, size in kv_groups(prepared.folder, manifest, settings)
    ]
    return profile
