import math

import numpy as np
import pytest

from daskhoals import InputError
from daskhoals.validation import check_choice, check_integer, check_number, check_positive


@pytest.mark.parametrize("check", [check_integer, check_number, check_positive])
@pytest.mark.parametrize("value", [True, "3", None, -1, math.nan, math.inf, [3], np.array([3, 4])])
def test_every_check_rejects_with_one_message_format(check, value):
    with pytest.raises(InputError) as raised:
        check("size", value)
    assert str(raised.value).startswith(f"size is {value!r}. Pass a ")


def test_the_bounds_of_an_integer_are_inclusive():
    assert [check_integer("n", np.int64(value), 1, 2) for value in (1, 2)] == [1, 2]
    for value in (0, 3, 1.0, 10**400):
        with pytest.raises(InputError, match="a whole number from 1 to 2, or None"):
            check_integer("n", value, 1, 2, alternative="None")


def test_the_bounds_of_a_positive_number_are_exclusive():
    assert check_positive("test_size", np.float32(0.5), below=1) == 0.5
    for value in (0, 1):
        with pytest.raises(InputError, match="a positive number below 1"):
            check_positive("test_size", value, below=1)


@pytest.mark.parametrize("value", ["svd", ["cp"], np.array(["cp", "cp"])])
def test_a_choice_lists_the_options(value):
    with pytest.raises(InputError, match="Pass one of 'tucker', 'cp'"):
        check_choice("decomposition", value, ["tucker", "cp"])
