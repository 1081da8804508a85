import grpc
import pytest

from despina.protocol.keys import Keyring
from despina.supervisor.guard.grpc_relay import relaying_grpc
from tests.support.ports import free_ports


async def test_a_caller_is_told_plainly_that_triton_is_away(tmp_path):
    (port,) = free_ports(1)
    async with (
        relaying_grpc("127.0.0.1", port, tmp_path / "absent", Keyring(["key"])),
        grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await channel.unary_unary("/inference.GRPCInferenceService/ServerReady")(b"")
    assert failure.value.code() is grpc.StatusCode.UNAVAILABLE
    assert failure.value.details() == "Triton is not running at the moment. Try again shortly."
