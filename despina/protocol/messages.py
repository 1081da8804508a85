"""A conversation with its images and tools, in the shape of OpenAI's chat API."""

import base64
import re
from functools import cache
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from despina.aliases import merge_aliases, names_by_field
from despina.protocol.limits import (
    MAX_IMAGE_EDGE,
    MAX_IMAGES,
    MAX_NAME_LENGTH,
    MAX_SAMPLED_FRAMES,
    MAX_TOOLS,
)
from despina.protocol.near_misses import refuse_near_misses

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class Input(BaseModel):
    """Something that a caller sent. Null and `[]` mean absent; unknown fields are dropped."""

    model_config = ConfigDict(allow_inf_nan=False, validate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_absent_and_repeated(cls, fields: Any) -> Any:
        return merge_aliases(cls, _without_absent(fields)) if isinstance(fields, dict) else fields


class SpellChecked(Input):
    """An input that refuses a near miss of a field's name, since that field's loss would matter."""

    @classmethod
    @cache
    def known_names(cls) -> frozenset[str]:
        return frozenset(cls.model_fields).union(*names_by_field(cls).values())

    @model_validator(mode="before")
    @classmethod
    def _refuse_near_misses(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            refuse_near_misses(_without_absent(fields), cls.known_names())
        return fields


def _without_absent(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None and value != []}


Edge = Annotated[int, Field(ge=1, le=MAX_IMAGE_EDGE)]
Pixels = Annotated[int, Field(ge=1, lt=2**63)]
Frames = Annotated[int, Field(ge=1, le=MAX_SAMPLED_FRAMES)]


class SizeOptions(Input):
    """How large a picture is shown to the model, and how many frames of what moves."""

    model_config = ConfigDict(extra="forbid")

    width: Edge | None = None
    height: Edge | None = None
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    min_frames: Frames | None = None
    max_frames: Frames | None = None
    #: These two are as Transformers' image processor takes them.
    size: Annotated[dict[Literal["longest_edge"], Edge], Field(min_length=1)] | None = None
    do_image_splitting: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, fields: Any) -> Any:
        """RTP-LLM's clients send every field, with -1 or protobuf's 0 in those they leave unset."""
        if not isinstance(fields, dict):
            return fields
        return {name: v for name, v in fields.items() if type(v) is bool or v not in (0, -1)}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for unit in ("pixels", "frames"):
            least, most = getattr(self, f"min_{unit}"), getattr(self, f"max_{unit}")
            if least and most and least > most:
                raise ValueError(f"min_{unit} is greater than max_{unit}")
        if self.size and (self.width or self.height):
            raise ValueError("give either size, or width and height")
        return self

    @property
    def has_edges(self) -> bool:
        return bool(self.size or self.width or self.height)

    def over(self, defaults: "SizeOptions") -> "SizeOptions":
        """These options, with `defaults` for the rest. The edges are replaced together."""
        given = self.model_dump(exclude_none=True)
        cleared = dict.fromkeys(("size", "width", "height")) if self.has_edges else {}
        return defaults.model_copy(update=cleared | given)


_SPARE_HEADER = re.compile(r"\s*data:[^,]{0,99},\s*(?=data:|https?:)", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"[\w+/=\s-]{32,}", re.ASCII)


def _as_url(text: str) -> str:
    """Clients mix up the fields that take a URL and those that take bare base64."""
    if header := _SPARE_HEADER.match(text):
        return text[header.end() :]
    return f"data:;base64,{text}" if _BARE_BASE64.fullmatch(text) else text


class Image(Input):
    """A picture or another medium, or the embedding that the vision model gave for a picture."""

    url: Annotated[str, AfterValidator(_as_url)] | None = None
    #: A document is a PDF, which the decoder turns into its pages.
    kind: Literal["image", "video", "audio", "document"] = "image"
    detail: Literal["auto", "low", "high", "original"] = "auto"
    preprocess_config: SizeOptions | None = Field(
        None, validation_alias=AliasChoices("preprocess_config", "mm_preprocess_config")
    )
    image_embeds: str | None = Field(None, description="A .npy file, in base64.")
    image_grid: tuple[int, int, int] | None = Field(None, description="Frames, rows and columns.")
    filename: str = ""
    offset: int = Field(0, ge=0, description="How much of its message's text comes before it.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.url is None) == (self.image_embeds is None):
            raise ValueError("an image needs either a URL or image_embeds")
        if self.image_embeds is not None and self.preprocess_config:
            raise ValueError("image_embeds are already encoded, so they take no preprocess_config")
        return self


#: What an error calls each kind.
NOUNS = {"image": "an image", "video": "a video", "audio": "a recording", "document": "a PDF"}
Images = Annotated[list[Image], Field(max_length=MAX_IMAGES, fail_fast=True)]


def _image_fields(part: Any) -> dict[str, Any] | None:
    match part:
        case {"type": "image_url" | "input_image" | "video_url" | "audio_url" as name}:
            kind = name.removeprefix("input_").removesuffix("_url")
            given = part.get(f"{kind}_url")
            return {**part, **(given if isinstance(given, dict) else {"url": given}), "kind": kind}
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return {"url": f"data:;base64,{data}", "kind": "audio"}
        case {"type": "image_embeds"}:
            return {**part, "kind": "image"}
        case {"type": "file", "file": {"file_data": str(data)} as file} if is_pdf(data):
            named = {name: file.get(name) for name in ("filename", "detail")}
            return {**named, "url": data, "kind": "document"}
    return None


def bytes_of_file(data: str) -> bytes:
    """From base64, or a data URL. Raises `ValueError`."""
    return base64.urlsafe_b64decode(data.rpartition(",")[2] + "==")


def file_start(data: str) -> bytes:
    """Enough of a file in base64 to tell its format."""
    try:
        return bytes_of_file(data.rpartition(",")[2][:32])
    except ValueError:
        return b""


def is_pdf(data: str) -> bool:
    return file_start(data).lstrip().startswith(b"%PDF-")


def text_of_file(data: str, kind: str) -> str:
    """A file in base64, or as a data URL. It must be text."""
    try:
        text = bytes_of_file(data).decode("utf-8-sig")
    except ValueError:
        text = None
    if is_pdf(data):
        raise ValueError("only text may stand here, but a part is a PDF")
    if text is None or "\0" in text:
        raise ValueError(f"a '{kind}' must be a PDF or UTF-8 text, so save it as one of those")
    return text


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "file", "file": {"file_data": str(data)} as file}:
                texts += filter(None, [str(file.get("filename") or ""), text_of_file(data, "file")])
            case _ if medium := _image_fields(part):
                raise ValueError(f"only text may stand here, but a part is {NOUNS[medium['kind']]}")
            case {"type": "input_audio"}:
                raise ValueError("an 'input_audio' needs its file in base64, as 'data'")
            case {"type": "file"}:
                raise ValueError("files are not stored, so a 'file' needs its own 'file_data'")
            case _:
                raise ValueError(
                    'each part must be {"type": "text", "text": "..."} or '
                    '{"type": "image_url", "image_url": {"url": "..."}}'
                )
    return "\n".join(texts)


Content = Annotated[
    str, BeforeValidator(_join_text_parts, json_schema_input_type=str | list[dict[str, Any]])
]


def _thought_in(part: Any) -> str | None:
    """The text of a part that holds reasoning. Mistral's holds parts of its own."""
    match part:
        case {"type": "thinking" | "reasoning" | "reasoning_text" | "redacted_thinking" as kind}:
            thought = _join_text_parts(part.get(kind) or part.get("text") or "")
            return thought if isinstance(thought, str) else None
    return None


#: Claude Code opens its system prompt with this line, which differs each time.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class FunctionCall(Input):
    name: str = ""
    arguments: str | dict[str, Any] = Field(
        "", description="JSON text, possibly cut short, or the object itself."
    )


class ToolCall(Input):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(SpellChecked):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    #: Callers send these as parts of `content`.
    images: SkipJsonSchema[Images] = Field([])

    @model_validator(mode="before")
    @classmethod
    def _lift_images(cls, fields: Any) -> Any:
        parts = fields.get("content") if isinstance(fields, dict) else None
        if not isinstance(parts, list):
            return fields
        places = [index for index, part in enumerate(parts) if _image_fields(part)]
        if not places:
            return fields
        if len(places) > MAX_IMAGES:
            raise ValueError(f"a message may have at most {MAX_IMAGES:,} images")
        bounds = zip([-1, *places], [*places, len(parts)], strict=True)
        texts = [_join_text_parts(parts[before + 1 : after]) for before, after in bounds]
        images = [
            {**(_image_fields(parts[place]) or {}), "offset": offset}
            for place, offset in zip(places, accumulate(map(len, texts)), strict=False)
        ]
        return fields | {"content": "".join(texts), "images": images}

    @model_validator(mode="before")
    @classmethod
    def _lift_thoughts(cls, fields: Any) -> Any:
        """It stands below `_lift_images` so that it runs first."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        thought = fields.get("thinking")  # As Ollama has it.
        if isinstance(parts := fields.get("content"), list):
            thought = "\n".join(filter(None, map(_thought_in, parts))) or thought
            fields = fields | {"content": [part for part in parts if _thought_in(part) is None]}
        has_own = any(map(fields.get, names_by_field(cls)["reasoning_content"]))
        is_lifted = thought and isinstance(thought, str) and not has_own
        return fields | {"reasoning_content": thought} if is_lifted else fields

    @model_validator(mode="after")
    def _drop_billing_header(self) -> Self:
        """It is not meant for the model, and would keep all that follows it out of the cache."""
        if self.role in ("system", "developer") and not self.images:
            self.content = _BILLING_HEADER.sub("", self.content)
        return self


def _keep_parts_with_images(content: Any) -> Any:
    if not (isinstance(content, list) and any(map(_image_fields, content))):
        return _join_text_parts(content)
    Message.model_validate({"role": "user", "content": content})
    return content


#: For other APIs' messages: what `Message` is sure to take as its content.
MixedContent = Annotated[str | list[Any], BeforeValidator(_keep_parts_with_images)]


class InputGrammar(Input):
    syntax: Literal["lark", "regex"]
    definition: str


class Function(SpellChecked):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    #: For a custom tool, whose one argument is `input`.
    input_grammar: SkipJsonSchema[InputGrammar | None] = None


class Tool(Input):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Input):
    name: Name


class NamedToolChoice(Input):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Literal["auto", "none", "required"] | NamedToolChoice
