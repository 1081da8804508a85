"""The HTTP gateway: turns OpenAI and Anthropic requests into Triton gRPC streams."""
