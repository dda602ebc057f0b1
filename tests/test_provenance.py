"""An option that stored work lacks means its default, so a new option never mixes with old work."""

import inspect
import json
from dataclasses import fields

import pytest

import latentprog as lp
from latentprog._provenance import check_resumable, is_same_model
from latentprog.recording.plans import RowRule
from latentprog.recording.settings import OPTION_DEFAULTS
from tests.recording.tiny import tiny_model, tiny_run, tiny_tokenizer


def test_a_store_without_an_option_resumes_only_at_its_default(tmp_path):
    recorder = lp.ActivationRecorder(tiny_model(), tiny_tokenizer(), layers=[1])
    recorder.record([tiny_run()], tmp_path)
    stored = json.loads((path := tmp_path / "store.json").read_text())
    del stored["settings"]["options"]["visible_only"]
    path.write_text(json.dumps(stored))
    assert len(recorder.record([tiny_run()], tmp_path)) == 1
    with pytest.raises(ValueError, match="visible_only is False there, but True here"):
        recorder.record([tiny_run()], tmp_path, visible_only=True)

    stored["settings"]["options"]["of a later release"] = True
    path.write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="of a later release is True there"):
        recorder.record([tiny_run()], tmp_path)


def test_every_option_that_picks_rows_has_its_default_listed():
    parameters = inspect.signature(lp.ActivationRecorder.record).parameters
    # Every store has a stride, and the default limit is the model's own.
    names = {field.name for field in fields(RowRule)} - {"stride", "max_tokens"}
    assert {name: parameters[name].default for name in names} == OPTION_DEFAULTS


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (("a", "1"), ("b", "1"), True),
        (("a", "1"), ("a", "2"), False),
        (("a", None), ("a", "2"), True),
        (("a", None), ("b", "2"), False),
        ((None, None), ("b", "2"), True),
    ],
)
def test_weights_decide_before_names_for_every_resume(first, second, is_same):
    assert is_same_model(first, second) == is_same_model(second, first) == is_same
    sides = [{"model": name, "model_fingerprint": digest} for name, digest in (first, second)]
    if is_same:
        check_resumable(*sides, "Here")
    else:
        with pytest.raises(ValueError, match="Here: model"):
            check_resumable(*sides, "Here")
