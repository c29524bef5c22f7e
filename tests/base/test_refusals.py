import pytest

import shoal
from shoal.base.refusals import refuse


def test_a_refusal_names_the_way_to_allow_its_kind_and_no_other():
    with pytest.raises(shoal.ShoalError, match=r'^Wrong\. .* `shoal\.allow\("drift"\)`'):
        refuse("drift", "Wrong.")
    shoal.allow("drift")
    refuse("drift", "Wrong.")
    with pytest.raises(shoal.ShoalError):
        refuse("same_rows", "Wrong.")


def test_a_misspelt_kind_is_answered_with_the_kinds():
    with pytest.raises(ValueError, match=r"no kind 'drifts'.*'drift'"):
        shoal.allow("drifts")
