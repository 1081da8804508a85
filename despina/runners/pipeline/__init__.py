"""One model's layers on several processes or machines.

The decoder is the first stage. It also keeps the head, so only hidden rows cross the network.

messages  what the decoder and a stage say to each other
stage     a range of layers, with their weights and their part of each block
host      a later stage's side: it joins a decoder, and answers its calls
remote    the decoder's side: it waits for the stages, calls them, and notices their loss
runner    the stages together, as one runner
"""

from despina.errors import UsageError
from despina.settings import DecoderSettings

_UNSUPPORTED = {
    "kv_offloading_size": "each block is spread over the stages",
    "prefill_peers": "each block is spread over the stages",
    "enable_return_routed_experts": "the stages do not send back their experts",
}


def refuse_unsupported(settings: DecoderSettings) -> None:
    for name, reason in _UNSUPPORTED.items():
        if getattr(settings, name):
            raise UsageError(
                f"--{name.replace('_', '-')} does not work with --pipeline-parallel-size, because "
                f"{reason}. Leave one of them out."
            )
