import pytest

from tests.support.seeing import SeeingModels


@pytest.fixture(scope="session")
def seeing_models(tmp_path_factory):
    return SeeingModels(tmp_path_factory.mktemp("seeing"))
