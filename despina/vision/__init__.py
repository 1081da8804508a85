"""From a picture's file to the tiles that a vision encoder takes. Only this imports Pillow."""
