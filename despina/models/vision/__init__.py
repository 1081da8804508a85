"""Converts the vision half of an Idefics3 checkpoint, such as SmolVLM's."""

from despina.models.vision.architecture import VisionArchitecture, read_vision_architecture
from despina.models.vision.graph import write_vision_graph

__all__ = ["VisionArchitecture", "read_vision_architecture", "write_vision_graph"]
