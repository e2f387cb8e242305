"""Fixtures for the tests of gpt-oss's Harmony format."""

import pytest

from tests.frontend.pipeline import Pipeline
from tests.support.harmony import harmony_folder


@pytest.fixture(scope="session")
def harmony_model(tmp_path_factory):
    return harmony_folder(tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="session")
def harmony(harmony_model):
    """A pipeline whose tokenizer and chat template are Harmony's."""
    return Pipeline(harmony_model)
