"""From the file of a picture, a video or a recording to its embeddings in a prompt."""
