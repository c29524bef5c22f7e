import re
import warnings

import pytest

import shoal
from shoal.base.errors import warn
from tests.support.harness import ROOT


def test_a_warning_points_at_the_users_line_and_obeys_a_filter_on_user_warnings():
    with pytest.warns(shoal.ShoalWarning) as caught:
        warn("Mind this.")
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(UserWarning):
        warn("Mind this.")


def test_no_module_gives_a_warning_of_another_category():
    sources = (ROOT / "src").rglob("*.py")
    warners = [path.name for path in sources if re.search(r"warnings\.warn\(", path.read_text())]
    assert warners == ["errors.py"]
