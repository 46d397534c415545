"""However a log is saved, the import gives back its episodes, or refuses with the cause."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import event, given, settings

from external_env import ConfigurationError
from external_env.offline import Recording, import_logs
from tests.offline import saved_logs
from tests.offline.saved_logs import DAMAGES, RIVALS, WORDS

COLUMNS = {"obs": "inside", "action": "mode", "reward": "comfort", "episode": "room"}


@settings(max_examples=8 * settings().max_examples)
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
                asked = [k for k, v in answers.items() if f"--{k.replace('_', '-')} '{v}'" in str(error)]
                if not asked:
                    raise
                event(f"asked for {asked[0]}")
                options[asked[0]] = answers.pop(asked[0])
        steps = [
            (each["eps_id"].partition(":")[2], each["t"], each["time"], each["obs"][0])
            + (each["actions"], each["rewards"], each["new_obs"][0])
            + (each["terminateds"], each["truncateds"])
            for each in Recording(out)
        ]  # fmt: skip
    assert steps == [
        (*each[:3], np.float32(each[3]), *each[4:6], np.float32(each[6]), *each[7:])
        for each in saved_logs.true_steps(drawn)
    ]
    assert (result.steps, result.episodes) == (len(steps), len(drawn))
    assert result.rows == rows == result.steps + sum(result.rows_left_out.values())
