"""Converts the vision half of an Idefics3 checkpoint, such as SmolVLM's."""

from despina.models.towers.idefics3 import VisionArchitecture, read_vision_architecture
from despina.models.tower import write_vision_graph

__all__ = ["VisionArchitecture", "read_vision_architecture", "write_vision_graph"]
