"""Reads a GGUF file as the checkpoint that llama.cpp made it from: config, tensors, tokenizer."""
