"""A frontend process for SmolLM2 with a scripted scheduler, shared by these tests."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.frontend.pipeline import Pipeline
from tests.frontend.scripted import ScriptedFrontend
from tests.support.checkpoints import smol_folder
from tests.support.templates import THINK, with_tag_tokens


@pytest.fixture(scope="session")
def _frontend():
    with ScriptedFrontend(smol_folder()) as frontend:
        yield frontend.come_up()


@pytest.fixture(scope="session")
def _thinker():
    with ScriptedFrontend(smol_folder(), chat_template=THINK) as frontend:
        yield frontend.come_up(1024)


def _accounted(frontend):
    """A test must account for every message to the scheduler, and cause no logged error."""
    yield frontend
    left = []
    while frontend.pending():
        left.append(frontend.receive())
    assert left == []
    assert "Traceback" not in frontend.log.read_text()


@pytest.fixture
def frontend(_frontend):
    yield from _accounted(_frontend)


@pytest.fixture
def thinker(_thinker):
    """A frontend whose template has tools and a switch for thinking."""
    yield from _accounted(_thinker)


@pytest.fixture
def background():
    """Runs a call that blocks until the test, as the scheduler, has answered."""
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@pytest.fixture(scope="session")
def spelt():
    """With SmolLM2's tokenizer, where each tag is several ordinary tokens."""
    return Pipeline(smol_folder())


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    """With a token for each tag."""
    pipeline = Pipeline(with_tag_tokens(tmp_path_factory.mktemp("tagged")))
    assert len(pipeline.encode("<think>[ARGS]")) == 2
    return pipeline


@pytest.fixture(scope="session", params=["spelt", "tagged"])
def pipeline(request):
    return request.getfixturevalue(request.param)
