# Despina on NVIDIA's Triton image, which has the security fixes that the embedded Triton lacks.
# This file has not been built or run. SECURITY.md says when to use it.
#
#   docker build -f deploy/nvidia.Dockerfile --build-arg TRITON_RELEASE=YY.MM -t despina .
#
# Give the newest release, and none before 25.07. Its Python must be 3.11 or 3.12.
ARG TRITON_RELEASE
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3

RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
# The embedded Triton is removed, so that the old one cannot be started by mistake.
RUN python3 -m venv /app \
    && /app/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[otel]" \
    && /app/bin/pip uninstall --yes nvidia-pytriton

RUN useradd --uid 10001 --create-home despina && install -d -o despina -g despina /cache
ENV PATH=/app/bin:$PATH \
    DESPINA_TRITONSERVER=/opt/tritonserver/bin/tritonserver \
    DESPINA_CACHE_DIR=/cache/despina \
    HF_HOME=/cache/huggingface
USER 10001
WORKDIR /home/despina
EXPOSE 8001 8080
ENTRYPOINT ["despina"]
CMD ["serve", "--host", "0.0.0.0"]
