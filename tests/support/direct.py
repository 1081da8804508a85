"""Calls a decoder as another service would: with Triton's own gRPC client."""

import json
import queue
from contextlib import contextmanager

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from despina.protocol.calls import GetStatus, encode_call
from despina.protocol.events import decode_events
from despina.protocol.tensors import triton_name
from tests.support.server import PATIENCE


class Refused(Exception):
    """Triton answered with an error."""


def tensor(name, value):
    if isinstance(value, np.ndarray) and value.dtype != np.int64:
        array = value
    elif isinstance(value, str | bytes):
        array = np.array([value.encode() if isinstance(value, str) else value], object)
    else:
        array = np.atleast_1d(np.array(value, bool if isinstance(value, bool) else np.int32))
    return InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def _outputs(result):
    arrays = {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}
    return {
        name: [each.decode() for each in array] if array.dtype == object else array
        for name, array in arrays.items()
    }


class Direct:
    def __init__(self, server, model_id, key=None, version="", **headers):
        self._version = str(version)
        self._headers = headers | ({"authorization": f"Bearer {key}"} if key else {})
        self._address = server.grpc_address
        self._name = triton_name(model_id)

    @contextmanager
    def open(self, options=None, parameters=None, request_id="", **tensors):
        """Yields an iterator of responses. Leaving early is a gRPC cancel."""
        if options is not None:
            tensors["sampling_parameters"] = json.dumps(options)
        inputs = [tensor(name, value) for name, value in tensors.items()]
        arrivals, is_over = queue.SimpleQueue(), False

        def responses():
            nonlocal is_over
            while not is_over:
                result, error = arrivals.get(timeout=PATIENCE)
                is_over = bool(error) or (
                    result.get_response().parameters["triton_final_response"].bool_param
                )
                if error:
                    raise Refused(error.message())
                # An ensemble's last response may hold nothing but the final flag.
                if outputs := _outputs(result):
                    yield outputs

        with InferenceServerClient(self._address) as client:
            client.start_stream(
                lambda result, error: arrivals.put((result, error)), headers=self._headers
            )
            client.async_stream_infer(
                self._name,
                inputs,
                self._version,
                request_id=request_id,
                parameters=parameters,
                enable_empty_final_response=True,
            )
            try:
                yield responses()
            finally:
                client.stop_stream(cancel_requests=not is_over)

    def call(self, options=None, **tensors):
        """Every response, as a dict of its outputs."""
        with self.open(options, **tensors) as responses:
            return list(responses)

    def status(self):
        [reply] = self.call(despina_call=encode_call(GetStatus()))
        return decode_events(reply["despina_events"][0])[0].result

    def generate(self, prompt, **options):
        """The one response to a text, a list of ids or a chat. Greedy unless told otherwise."""
        if isinstance(prompt, str):
            tensors = {"text_input": prompt}
        elif isinstance(prompt[0], dict):
            tensors = {"messages": json.dumps(prompt)}
        else:
            tensors = {"input_ids": prompt}
        [reply] = self.call(
            {"temperature": 0, "return_token_ids": True, **options},
            exclude_input_in_output=True,
            return_finish_reason=True,
            return_num_output_tokens=True,
            return_logprobs=True,
            **tensors,
        )
        token_ids = iter(reply.get("output_ids", np.empty(0)).tolist())
        choices = [[next(token_ids) for _ in range(count)] for count in reply["num_output_tokens"]]
        return reply | {
            "choices": choices,
            "ids": choices[0],
            "text": reply["text_output"][0],
            "statistics": json.loads(reply["statistics"][0]),
        }


def chosen_logprobs(logprobs_json):
    """The first entry at each position is the token that is really there."""
    return [each and next(iter(each.values()))["logprob"] for each in json.loads(logprobs_json)]
