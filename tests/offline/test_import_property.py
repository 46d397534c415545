"""However a log is saved, the import gives back its episodes, or refuses with the cause."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import event, given, settings

from external_env import ConfigurationError
from external_env.offline import Recording, import_logs
from tests.offline import saved_logs
from tests.offline.saved_logs import DAMAGES, RIVALS, WORDS

pytestmark = pytest.mark.slow

COLUMNS = {"obs": "inside", "action": "mode", "reward": "comfort", "episode": "room"}


@settings(max_examples=5 * settings().max_examples)
@given(saved_logs.episodes(), saved_logs.forms)
def test_the_import_gives_back_the_true_episodes_or_refuses_with_the_cause(drawn, form):
    with tempfile.TemporaryDirectory() as name:
        logs, out = Path(name, "logs"), Path(name, "out")
        logs.mkdir()
        time, rows, damaged = saved_logs.save(drawn, form, logs)
        options = COLUMNS | {"time": time, "terminated": "failed", "labels": WORDS}
        answers = {}
        if saved_logs.has_two_decimal_readings(drawn, form):
            answers["decimal"] = form.decimal
        if saved_logs.has_two_date_readings(drawn, form):
            answers["time_format"] = RIVALS[form.spelling][0]
        if form.damage:
            event(f"refused: {form.damage}")
            with pytest.raises(ConfigurationError, match=DAMAGES[form.damage]) as refusal:
                import_logs(logs, out, **options, **answers)
            assert form.damage == "other values" or damaged in str(refusal.value)
            assert not out.exists()
            return
        result = None
        while result is None:
            try:
                result = import_logs(logs, out, **options)
            except ConfigurationError as error:
                asked = [
                    k for k, v in answers.items() if f"--{k.replace('_', '-')} '{v}'" in str(error)
                ]
                if not asked:
                    raise
                event(f"asked for {asked[0]}")
                options[asked[0]] = answers.pop(asked[0])
        steps = list(map(saved_logs.as_tuple, Recording(out)))
    assert steps == list(saved_logs.true_steps(drawn))
    assert (result.steps, result.episodes) == (len(steps), len(drawn))
    assert result.rows == rows == result.steps + sum(result.rows_left_out.values())
