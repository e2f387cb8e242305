"""Tests what /health, which needs no API key, says of several models."""

from types import SimpleNamespace as Fake

from headrace.config.server_config import ServerConfig
from headrace.frontend.api.admin.status import describe_health


def test_a_server_with_a_key_keeps_its_models_names_to_itself():
    def health(**flags):
        engine, config = Fake(ready=True, info=Fake(device="cpu")), ServerConfig(**flags)
        return describe_health(
            [Fake(engine=engine, config=config, catalog=Fake(base=name)) for name in "ab"]
        )

    assert health()["models"] == {"a": True, "b": True}
    assert health(api_key="k") == {"status": "ok", "device": "cpu"}
