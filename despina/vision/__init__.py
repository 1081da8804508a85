"""From a picture's file to its embeddings in a prompt. Only this imports Pillow."""
