"""What the model of the shared `scripted_server` says, by cue. See `scripted.py`."""

SCRIPTS = {
    "/hello": "Hello there.",
    "/forever": ["tick", " tock", ...],
}
