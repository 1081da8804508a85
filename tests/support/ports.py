from despina.supervisor.installation import free_ports
from despina.supervisor.settings import TritonSettings


def triton_on_free_ports(**settings):
    http, grpc, metrics = free_ports(3)
    return TritonSettings(
        triton_http_port=http, triton_grpc_port=grpc, triton_metrics_port=metrics, **settings
    )
