#!/bin/sh
# Exports models to ONNX with Optimum and onnxruntime-genai, in an environment of their own.
#
#   scripts/references/make_exports.sh real DIR    SmolLM2-135M-Instruct and distilgpt2, for checks/exports.py
#   scripts/references/make_exports.sh tiny DIR    the fixtures in tests/data/exports
#
# Those tools need PyTorch. Name a CPU build, as a wheel or a requirement, in TORCH.
set -eu
export ORT_DISABLE_TELEMETRY=1

environment=${EXPORT_ENV:-${XDG_CACHE_HOME:-$HOME/.cache}/despina-exporters}
python=$environment/bin/python

if [ ! -d "$environment/for-genai" ]; then
    python3 -m venv "$environment"
    "$python" -m pip install "${TORCH:-torch==2.13.0+cpu}"
    "$python" -m pip install "optimum-onnx[onnxruntime]==0.1.0" "onnxruntime-genai==0.18.0" \
        onnx-ir onnxscript
    # Optimum needs Transformers 4, and the builder needs 5.
    "$python" -m pip install --target "$environment/for-genai" "transformers==5.27.1"
fi
exec "$python" "$(dirname "$0")/make_exports.py" "$@"
