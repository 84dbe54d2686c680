"""The server can read the state file of a kernel of any other version."""

import json

from hypothesis import given
from hypothesis import strategies as st

from jupyter_gpumem.frontends import state_file
from jupyter_gpumem.results.diagnoses import Alert

ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["holders", "devices", "number"]), inner)
    ),
    max_leaves=6,
)


@given(
    st.dictionaries(st.sampled_from(["uses", "cells", "warning", "holders", "version"]), ANY_JSON)
)
def test_any_shape_of_state_is_read_in_part(tmp_path_factory, contents):
    path = tmp_path_factory.getbasetemp() / "any.gpumem"
    path.write_text(json.dumps({"pid": 7, "started": 1.5, **contents}))
    state = state_file.read(path)
    assert (state.pid, state.uses, state.cells, state.warning) == (7, [], [], None)


def test_text_that_is_not_valid_unicode_survives(tmp_path):
    alert = state_file.from_result(Alert("growth", "`\ud800` grew"), state_file.Alert)
    state = state_file.State(pid=7, started=1.5, warning=alert)
    state_file.write(tmp_path / "state", state)
    assert state_file.read(tmp_path / "state") == state
