"""What a model is for. Its task decides which routes answer for it and which options it reads."""

from enum import StrEnum


class Task(StrEnum):
    """Each has its name, what a message calls such a model, and its plainest route."""

    GENERATE = "generate", "a model that writes text", "/v1/completions"
    EMBED = "embed", "an embedding model", "/v1/embeddings"
    SCORE = "score", "a reranker", "/v1/rerank"
    CLASSIFY = "classify", "a classifier", "/classify"
    TRANSCRIBE = "transcribe", "a speech model", "/v1/audio/transcriptions"

    noun: str
    route: str

    def __new__(cls, name: str, noun: str = "", route: str = "") -> "Task":
        task = str.__new__(cls, name)
        task._value_, task.noun, task.route = name, noun, route
        return task

    @property
    def generates(self) -> bool:
        """The other tasks read an input once, and so have no engine and no KV cache."""
        return self in (Task.GENERATE, Task.TRANSCRIBE)
