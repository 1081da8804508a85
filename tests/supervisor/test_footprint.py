"""Each process of a server loads only what it needs. The benchmark has the megabytes."""


def libraries_of(process):
    return " ".join(each.path for each in process.memory_maps())


def test_the_supervisor_and_the_gateway_have_no_numpy(scripted_server):
    for process in (scripted_server.processes[0], scripted_server.gateways[0]):
        libraries = libraries_of(process)
        assert "pydantic" in libraries and "numpy" not in libraries


def test_a_logits_model_that_nobody_calls_has_imported_nothing(scripted_server):
    assert "pydantic" in libraries_of(scripted_server.stub("scripted"))
    assert "pydantic" not in libraries_of(scripted_server.stub("scripted_logits"))
