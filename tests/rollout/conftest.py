import pytest

from megarl.rollout.store import SampleFiles


@pytest.fixture
def files(tmp_path):
    return SampleFiles(tmp_path / "files")
