# One image for both services: `despina serve --headless` and `despina gateway`.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
# Triton's Python backend embeds the interpreter, so it needs the shared library too.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 libpython3.11 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-venv
COPY . /source
RUN python3 -m venv /app \
    && /app/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[otel]" \
    && /app/bin/pip uninstall --yes pip setuptools

FROM python
RUN useradd --uid 10001 --create-home despina && install -d -o despina -g despina /cache
COPY --from=build /app /app
ENV PATH=/app/bin:/usr/bin:/bin \
    DESPINA_CACHE_DIR=/cache/despina \
    HF_HOME=/cache/huggingface
USER 10001
WORKDIR /home/despina
EXPOSE 8001 8080
ENTRYPOINT ["despina"]
CMD ["serve", "--host", "0.0.0.0"]
