# docker compose -f docker-compose.replicas.yml up --scale triton=3

services:
  triton:
    extends: {file: docker-compose.yml, service: triton}
    command: [serve, --headless, --triton-host, 0.0.0.0, --health-port, "8003"]
    # A replica's threads and KV pool follow these.
    cpus: ${REPLICA_CPUS:-2}
    mem_limit: ${REPLICA_MEMORY:-4g}
    # Replicas cannot share a published port. The proxy has it.
    ports: !reset []
    healthcheck:
      test:
        - CMD
        - python3
        - -Ic
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8003/health")

  proxy:
    image: haproxy:3.0
    restart: unless-stopped
    cap_drop: [ALL]
    environment:
      PROXY_ADDRESS: :8001
    volumes:
      - ./deploy/helm/despina/files/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    ports:
      - 127.0.0.1:8001:8001

  gateway:
    extends: {file: docker-compose.yml, service: gateway}
    command: [gateway, --host, 0.0.0.0, --triton-url, "proxy:8001", --behind-proxy]
    depends_on:
      proxy:
        condition: service_started

volumes:
  models:
  responses:
