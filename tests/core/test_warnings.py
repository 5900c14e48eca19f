import pickle
import warnings

import fedtypes as ft
from fedtypes.core.errors import Code, warn


def test_a_warning_comes_once_for_each_of_the_users_lines():
    with warnings.catch_warnings(record=True, action="default") as told:
        for _ in range(3):
            warn("a guess", Code.DOUBTFUL_DATA, hint="say it")
        warn("a guess", Code.DOUBTFUL_DATA, hint="say it")
    assert [(w.filename, w.lineno - told[0].lineno) for w in told] == [(__file__, 0), (__file__, 1)]
    assert str(told[0].message) == "warning[FT401]: a guess\nhint: say it"


def test_a_warning_survives_the_way_from_a_worker():
    warning = pickle.loads(pickle.dumps(ft.FedtypesWarning("a guess", Code.DOUBTFUL_DATA, "say it")))
    assert (warning.message, warning.code, warning.hint) == ("a guess", Code.DOUBTFUL_DATA, "say it")
