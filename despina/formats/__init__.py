"""What a converted model keeps on disk, which every later release must keep reading."""
