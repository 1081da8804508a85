"""From a picture's or a video's file to its embeddings in a prompt."""
