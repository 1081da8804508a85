import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.gateway import Client, gateway_command

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@asynccontextmanager
async def grpc_collector(exports):
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        async def Export(self, request, context):
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.aio.server()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"grpc://127.0.0.1:{port}"
    await server.stop(None)


@asynccontextmanager
async def http_collector(exports):
    async def export(request):
        exports.append(trace_service_pb2.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response()

    async with RawTestServer(export) as server:
        yield str(server.make_url("/v1/traces"))


@pytest.mark.parametrize("collector", [grpc_collector, http_collector])
async def test_a_generation_is_a_span_in_the_callers_trace(narrow_server, narrow, collector):
    exports = []
    async with collector(exports) as endpoint:
        flags = ("--otlp-traces-endpoint", endpoint)
        with gateway_command(narrow_server.grpc_address, *flags) as (process, url):
            async with Client(url) as client:
                await client.wait_for_health()
                await client.complete(
                    {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}, prompt="hush"
                )
                await client.post(prompt=[10**6])
            process.terminate()
            await asyncio.to_thread(process.wait)

    served, refused = (s for e in exports for s in e.resource_spans[0].scope_spans[0].spans)
    attributes = {attribute.key: attribute.value for attribute in served.attributes}
    assert (served.trace_id.hex(), served.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert attributes["gen_ai.usage.completion_tokens"].int_value == 8
    assert refused.status.code == refused.status.STATUS_CODE_ERROR
    assert "hush" not in str(exports)
