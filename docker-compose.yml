# DESPINA_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct docker compose up
# FILES=~/models DESPINA_MODEL=my.gguf docker compose up
# docs/install.md lists the variables.

x-despina: &despina
  build: .
  init: true
  restart: unless-stopped
  # Longer than the 30 seconds that requests get to finish.
  stop_grace_period: 45s
  cap_drop: [ALL]
  working_dir: /files

x-both: &both
  DESPINA_API_KEY: ${DESPINA_API_KEY:-}
  DESPINA_ENABLE_ADMIN_ENDPOINTS: ${DESPINA_ENABLE_ADMIN_ENDPOINTS:-}

x-files: &files
  type: bind
  source: ${FILES:-./examples}
  target: /files
  read_only: true
  bind: {create_host_path: false}

services:
  triton:
    <<: *despina
    command: [serve, --headless, --triton-host, 0.0.0.0]
    environment:
      DESPINA_MODEL: ${DESPINA_MODEL:-}
      DESPINA_MODELS_DIR: ${DESPINA_MODELS_DIR:-}
      DESPINA_MODELS_CONFIG: ${DESPINA_MODELS_CONFIG:-}
      DESPINA_CONFIG: ${DESPINA_CONFIG:-}
      <<: *both
      DESPINA_TRITON_HTTP_HOST: ${DESPINA_TRITON_HTTP_HOST:-}
      HF_TOKEN: ${HF_TOKEN:-}
    shm_size: 1g
    volumes:
      - models:/cache
      - *files
    ports:
      - 127.0.0.1:8001:8001
    healthcheck:
      test: [CMD, python3, -Ic, 'import socket; socket.create_connection(("127.0.0.1", 8001))']
      interval: 5s
      timeout: 5s
      # The first start downloads and converts the model.
      start_period: 30m

  gateway:
    <<: *despina
    command: [gateway, --host, 0.0.0.0, --triton-url, "triton:8001"]
    environment:
      DESPINA_CONFIG: ${GATEWAY_CONFIG:-}
      <<: *both
    volumes:
      # For a --response-store.
      - responses:/cache
      - *files
    depends_on:
      triton:
        condition: service_healthy
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      test:
        - CMD
        - python3
        - -Ic
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8080/health")
      interval: 5s
      timeout: 5s
      start_period: 30s

volumes:
  models:
  responses:
