"""Streams a chat reply from a decoder over Triton's gRPC. It needs only `tritonclient[grpc]`.

python examples/grpc_client.py "Why is the sky blue?"
"""

import argparse
import asyncio
import json

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient


def tensor(name: str, datatype: str, value: object) -> InferInput:
    array = np.array([value], bool if datatype == "BOOL" else object)
    return InferInput(name, [1], datatype).set_data_from_numpy(array)


async def chat(url: str, model: str, question: str) -> None:
    inputs = [
        tensor("messages", "BYTES", json.dumps([{"role": "user", "content": question}])),
        tensor("sampling_parameters", "BYTES", json.dumps({"temperature": 0, "max_tokens": 200})),
        tensor("stream", "BOOL", True),
    ]

    async def requests():
        yield {"model_name": model, "inputs": inputs}

    async with InferenceServerClient(url) as client:
        async for result, error in client.stream_infer(requests()):
            if error:
                raise SystemExit(error.message())
            print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Streams a chat reply over Triton's gRPC.")
    parser.add_argument("question")
    parser.add_argument("--url", default="127.0.0.1:8001")
    parser.add_argument("--model", default="HuggingFaceTB_SmolLM2-360M-Instruct")
    args = parser.parse_args()
    asyncio.run(chat(args.url, args.model, args.question))
