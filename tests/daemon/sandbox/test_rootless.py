from pathlib import Path

import pytest

from tests.daemon.sandbox.support import as_ordinary_user
from tests.support import require_root


@pytest.mark.parametrize("topics", ["steps walls bare_image", "live limits kept"])
def test_the_same_tests_pass_for_an_ordinary_user(topics):
    require_root()
    files = [str(Path(__file__).with_name(f"test_{topic}.py")) for topic in topics.split()]
    result = as_ordinary_user("-m", "pytest", "-q", "-p", "no:cacheprovider", *files)
    assert result.returncode == 0, result.stdout + result.stderr
