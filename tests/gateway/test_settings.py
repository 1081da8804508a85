import pytest
from pydantic import ValidationError

from despina_gateway.settings import GatewaySettings, Plan


@pytest.mark.parametrize("given", ['["a", "b"]', ['["a", "b"]'], "a, b", ["a,b"], ["a", "b"]])
def test_a_list_reads_the_same_however_it_is_written(given):
    assert GatewaySettings(allowed_origins=given).allowed_origins == ["a", "b"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"ssl_keyfile": "key.pem"}, "--ssl-certfile"),
        ({"ssl_certfile": "cert.pem", "ssl_ca_certs": "ca.pem"}, "--ssl-cert-reqs"),
        ({"allowed_origins": "*", "allow_credentials": True}, "--allowed-origins"),
        ({"behind_proxy": True, "max_loaded_models": 1}, "--behind-proxy"),
        ({"behind_proxy": True, "enable_admin_endpoints": True}, "--behind-proxy"),
        ({"api_key": [""]}, "api_key"),
    ],
)
def test_settings_that_could_not_be_honoured_are_refused(settings, named):
    with pytest.raises(ValidationError, match=named):
        GatewaySettings(**settings)


def test_a_child_gets_the_keys_but_a_log_does_not():
    plan = Plan(settings=GatewaySettings(api_key="se,cret"))

    assert Plan.model_validate_json(plan.as_line()).settings.api_key == ["se,cret"]
    assert "cret" not in repr(plan)
