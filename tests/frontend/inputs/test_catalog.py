"""Tests that two models cannot come to share an adapter's name."""

import asyncio
from types import SimpleNamespace as Fake
from unittest.mock import AsyncMock, Mock

import pytest

from headrace import InvalidRequestError
from headrace.config.server_config import ServerConfig
from headrace.frontend.inputs import catalog
from headrace.frontend.served_models import ServedModels


def model(name):
    config = ServerConfig(model=name, allow_runtime_lora_updating=True)
    engine = Mock(confirm_adapter=AsyncMock())
    return Fake(config=config, catalog=catalog.ModelCatalog(config, None, engine))


@pytest.mark.parametrize("fails", [False, True])
def test_a_name_is_taken_while_its_adapter_loads(monkeypatch, fails):
    monkeypatch.setattr(catalog, "find_adapter", Mock())
    monkeypatch.setattr(catalog, "read_adapter", Mock(side_effect=ValueError if fails else None))
    models = ServedModels([model("a"), model("b")])

    async def load(base):
        await models.for_adapter("tuned", base).catalog.load("tuned", "path", replace=False)

    async def race():
        _, second = await asyncio.gather(load("b"), load("a"), return_exceptions=True)
        assert isinstance(second, InvalidRequestError) and "by the model 'b'" in str(second)

    asyncio.run(race())
    assert models.for_adapter("tuned", None).catalog.base == ("a" if fails else "b")
