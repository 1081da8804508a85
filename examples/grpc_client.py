"""Streams a chat reply from a decoder over Triton's gRPC. It needs only `tritonclient[grpc]`.

python examples/grpc_client.py "Why is the sky blue?"
python examples/grpc_client.py "What is the weather in Oslo?" --tools
python examples/grpc_client.py "Tell me a story." --token-ids --cancel-after 5
"""

import argparse
import asyncio
import json
import os
import uuid

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather in a city.", "parameters": CITY}


def tensor(name: str, array: np.ndarray) -> InferInput:
    return InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def as_json(name: str, value: object) -> InferInput:
    return tensor(name, np.array([json.dumps(value)], object))


async def chat(client: InferenceServerClient, args: argparse.Namespace) -> None:
    options = {"temperature": 0, "max_tokens": 200, "return_token_ids": args.token_ids}
    if args.tools:
        options["tools"] = [{"type": "function", "function": WEATHER}]
    # A prompt of token ids would be tensor("input_ids", np.array(ids, np.int32)).
    inputs = [
        as_json("messages", [{"role": "user", "content": args.question}]),
        as_json("sampling_parameters", options),
        tensor("stream", np.array([True])),
    ]

    async def requests():
        # The server's log names the request by this id.
        yield {"model_name": args.model, "inputs": inputs, "request_id": uuid.uuid4().hex}

    headers = {"authorization": f"Bearer {args.api_key}"} if args.api_key else None
    responses = client.stream_infer(requests(), headers=headers)
    token_ids, calls, num_responses = [], {}, 0
    async for result, error in responses:
        if error:
            raise error
        print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
        if (new_ids := result.as_numpy("output_ids")) is not None:
            token_ids += new_ids.tolist()
        # A call's first part has its name, and later parts add to its arguments.
        for part in json.loads(result.as_numpy("tool_calls")[0]) if args.tools else []:
            call = calls.setdefault(part["index"], {"name": part.get("name"), "arguments": ""})
            call["arguments"] += part["arguments"]
        if (num_responses := num_responses + 1) == args.cancel_after:
            responses.cancel()
            break
    print()
    for call in calls.values():
        print(f"Call: {call['name']}({call['arguments']})")
    if args.token_ids:
        print("Token ids:", *token_ids)


async def main() -> None:
    parser = argparse.ArgumentParser(description="Streams a chat reply over Triton's gRPC.")
    parser.add_argument("question")
    parser.add_argument("--url", default="127.0.0.1:8001")
    parser.add_argument("--model", default="HuggingFaceTB_SmolLM2-360M-Instruct")
    parser.add_argument("--api-key", default=os.environ.get("DESPINA_API_KEY"))
    parser.add_argument("--tools", action="store_true", help="offer a weather tool")
    parser.add_argument("--token-ids", action="store_true", help="print the reply's token ids")
    parser.add_argument("--cancel-after", type=int, metavar="N", help="cancel after N pieces")
    args = parser.parse_args()
    async with InferenceServerClient(args.url) as client:
        try:
            await chat(client, args)
        except InferenceServerException as error:
            raise SystemExit(error.message()) from None


if __name__ == "__main__":
    asyncio.run(main())
