# DESPINA_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct docker compose up

x-despina: &despina
  build: .
  init: true
  restart: unless-stopped
  # Longer than the 30 seconds that requests get to finish.
  stop_grace_period: 45s
  cap_drop: [ALL]

services:
  triton:
    <<: *despina
    command: [serve, --headless, --triton-host, 0.0.0.0]
    environment:
      DESPINA_MODEL: ${DESPINA_MODEL:-}
      # Nothing outside the container needs Triton's HTTP port. See SECURITY.md.
      DESPINA_TRITON_HTTP_HOST: ${DESPINA_TRITON_HTTP_HOST:-127.0.0.1}
      HF_TOKEN: ${HF_TOKEN:-}
    shm_size: 1g
    volumes:
      - models:/cache
    ports:
      # Triton has no API key, so keep this on loopback.
      - 127.0.0.1:8001:8001
    healthcheck:
      test:
        - CMD
        - python3
        - -Ic
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8000/v2/health/ready")
      interval: 5s
      timeout: 5s
      # The first start downloads and converts the model.
      start_period: 30m

  gateway:
    <<: *despina
    command: [gateway, --host, 0.0.0.0, --triton-url, "triton:8001"]
    environment:
      DESPINA_API_KEY: ${DESPINA_API_KEY:-}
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
