"""Transcribes recordings with Whisper: a window at a time, each as a sequence of the engine."""
