models-config: models.toml
max-model-len: 4K
kv-cache-memory-bytes: 64MiB
threads: 1
default-chat-template-kwargs: {enable_thinking: true}
response-store: responses.db
max_loaded_models: 2
