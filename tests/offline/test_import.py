"""A log as people really save it gives the same recording as a clean one, or a clear message."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box

from external_env import ConfigurationError, ExternalEnvWarning, Policy
from external_env.offline import evaluate, import_logs
from external_env.offline._import import steps, tables
from external_env.testing import check_recording
from external_env.training import train
from tests.training import plants

CLEAN = """time,room,inside,mode,comfort,failed
2026-03-01 08:00,a,19.5,HIGH,-0.5,0
2026-03-01 08:00,b,21.25,OFF,-1.25,0
2026-03-13 09:00,a,20.5,OFF,-0.5,0
2026-03-13 09:00,b,1020.5,HIGH,-9,1
"""
COLUMNS = {
    "obs": "Inside",
    "action": "MODE",
    "reward": "comfort",
    "episode": "room",
    "time": "time",
}


def imported(tmp_path, text, **options):
    number = len(list(tmp_path.iterdir()))
    file, out = tmp_path / f"{number}.csv", tmp_path / f"out {number}"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    import_logs(file, out, **COLUMNS | {"terminated": "failed"} | options)
    return pd.read_parquet(out)


def test_rows_become_steps_of_their_own_episodes(tmp_path):
    table = imported(tmp_path, CLEAN)
    assert np.vstack(table["obs"]).ravel().tolist() == [19.5, 21.25, 1020.5]
    assert np.vstack(table["new_obs"]).ravel().tolist() == [20.5, 1020.5, 1020.5]
    assert (table["actions"].tolist(), table["t"].tolist()) == ([0, 1, 0], [0, 0, 1])
    assert (table["truncateds"].tolist(), table["terminateds"].tolist()) == ([1, 0, 0], [0, 0, 1])
    assert table["time"][2] == pd.Timestamp("2026-03-13 09:00", tz="UTC").timestamp()


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
VARIANTS = {
    "decimal commas": GERMAN.replace("1020", "1.020"),
    "tabs": CLEAN.replace(",", "\t"),
    "mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "title and empty rows": f"Heating, March\n\n{HEADER}{ROWS[0]},,,,,\n\n{''.join(ROWS[1:])}",
    "letter case and spaces": CLEAN.replace("inside", " INSIDE ")
    .replace("OFF", "off ")
    .replace(",0\n", ",FALSE\n"),
    "thousands": CLEAN.replace("1020.5", '"1,020.5"'),
    "typeset": GERMAN.replace(";-", ";\N{MINUS SIGN}").replace("1020", "1\N{NO-BREAK SPACE}020"),
    "newest first": HEADER + "".join(reversed(ROWS)),
    "dotted dates": GERMAN.replace("2026-03-01", "01.03.2026").replace("2026-03-13", "13.03.2026"),
    "month first": CLEAN.replace("2026-03-01", "3/1/2026").replace("2026-03-13", "3/13/2026"),
    "month names": CLEAN.replace("2026-03-01", "1-Mar-26").replace("2026-03-13", "13-MAR-26"),
    "weekdays": CLEAN.replace("2026-03-01", "Sun 1 March 2026").replace(
        "2026-03-13", "Fri 13 March 2026"
    ),
    "only digits": CLEAN.replace("-03-01 08:", "030108").replace("-03-13 09:", "031309"),
    "twelve hours": CLEAN.replace("08:00", "8:00:00 am").replace("09:00", "9:00 AM"),
    "offsets": CLEAN.replace(" 08:00", "T04:30-0330").replace(" 09:00", "T09:00:00.000Z"),
    "mixed line ends": HEADER + ROWS[0].replace("\n", "\r\n") + "\r".join(ROWS[1:]).strip(),
    "a separator after each row": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "a separator after the header": HEADER.replace("\n", ",\n") + "".join(ROWS),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("HIGH", '"HIGH"'),
    "two exports in one file": CLEAN + HEADER + "".join(ROWS[2:]),
    "an index without a name": f",{HEADER}" + "".join(f"{i},{r}" for i, r in enumerate(ROWS)),
    "row names of R": HEADER + "".join(f'"{i + 5}",{row}' for i, row in enumerate(ROWS)),
    "a note of two lines": f'"my\nnote",{HEADER}' + "".join(f'"a,\nb",{row}' for row in ROWS),
    "a total": CLEAN + "Total,,1081.75,,-11.25,1\n",
    "a sum and an average": CLEAN + "Summe,,1081.75,,-11.25,1\nAverage,,270,,-3,0\n\n\n\n",
    "a total and a quoted empty row": CLEAN + 'Total,,1081.75,,-11.25,1\n"","","","","",""\n',
    "UTF-16 with its mark": CLEAN.replace(",", "\t").encode("utf-16"),
    "two exports with marks": f"\ufeff{HEADER}{ROWS[0]}\ufeff{HEADER}" + "".join(ROWS[1:]),
    "two exports with spaces": (CLEAN + HEADER).replace(",", ", "),
    "flags in German": GERMAN.replace(";0\n", ";FALSCH\n").replace(";1\n", ";WAHR\n"),
    "short years": CLEAN.replace("2026-03-01", "01/03/26").replace("2026-03-13", "13/03/26"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_gives_the_same_recording(tmp_path, name):
    pd.testing.assert_frame_equal(imported(tmp_path, VARIANTS[name]), imported(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("21.25", "#N/A"), r"line 3, column 'Inside': the cell holds '#N/A'"),
        (CLEAN.replace("21.25", "nan"), "line 3, column 'Inside'"),
        (CLEAN.replace("-1.25", ""), "line 3, column 'comfort': the cell is empty"),
        (CLEAN.replace("OFF,-1", "#REF!,-1"), "line 3, column 'MODE'"),
        (CLEAN.replace("inside", "insde"), "no column 'Inside'. Did you mean 'insde'"),
        (CLEAN.replace("21.25", "21,25"), "line 3, has 7 cells"),
        (
            CLEAN.replace("2026-03-01", "01/03/2026").replace("2026-03-13", "02/03/2026"),
            "--time-format",
        ),
        ("time;room;inside;mode;comfort;failed\n1;a;1,020;OFF;1;0\n", "--decimal"),
        (CLEAN.replace("room", "röm").encode("cp1252"), "--encoding"),
        (HEADER, "no row"),
        (HEADER + ",,degC,,EUR,\n" + "".join(ROWS), r"line 2.*'degC', but it must be a number\.$"),
        (CLEAN + "# restart\n", "line 6, has 1 cell,"),
        ("", "it is empty"),
        (HEADER + ROWS[0] + ROWS[1].replace("21.25", "#N/A"), "line 3.*'#N/A'.*a number"),
        (HEADER + '"a","1","b","2","OFF","1","0"\n', "line 2, has 7 cells"),
        (HEADER + '"08:00",a,1,OFF,1,0,7\n"08:10",a,2,OFF,1,0,7\n', "line 2, has 7 cells"),
        (CLEAN.replace("21.25", "21.25 °C"), "line 3, column 'Inside'"),
        (CLEAN.replace("21.25", '"21,25"'), "line 3, column 'Inside'.*same decimal mark"),
        (CLEAN.replace("OFF,-1", "3,-1"), "line 3, column 'MODE'.*--labels"),
        (CLEAN.replace("21.25,OFF,-1.25,0", "21,25,OFF,-1.25,"), "line 3, has 7 cells"),
        (CLEAN.replace("21.25,OFF,-1.25,0", "21.25,OFF,-1.25"), "line 3, has 5 cells"),
        (CLEAN.replace("21.25,OFF,-1.25,0", "21,25,OFF,-1,25,0"), "line 3, has extra cells"),
        (HEADER + "".join(ROWS).replace(".", ",", 1).replace("\n", ",9\n"), "line 2, has"),
        (CLEAN.replace("13 09:00,b", "13 25:00,b"), "line 5, column 'time'"),
        (CLEAN.replace("13 09:00,b", "13 09:00Z,b"), "line 5.*offset"),
        (CLEAN.replace("2026-03-13 09:00,b", "13.03.2026 09:00,b"), "line 5.*--time-format"),
        (CLEAN.replace("2026-03-01", "26/03/01").replace("2026-03-13", "26/03/13"), "'%y/%m/%d'"),
    ],
)
def test_a_bad_or_ambiguous_file_is_explained_and_nothing_is_written(tmp_path, text, message):
    with pytest.raises(ConfigurationError, match=message):
        imported(tmp_path, text)
    assert [each.name for each in tmp_path.iterdir()] == ["0.csv"]


def test_episode_names_that_differ_only_in_letter_case_draw_a_warning(tmp_path):
    with pytest.warns(ExternalEnvWarning, match="'A' and 'a' differ only"):
        assert imported(tmp_path, CLEAN.replace(",b,", ",A,"))["eps_id"].nunique() == 2


def test_a_long_parquet_log_without_episodes_is_cut_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_ROWS_IN_A_FILE", 7)
    monkeypatch.setattr(tables, "CELLS_AT_ONCE", 5)
    numbers = np.arange(50.0)
    log = {"x": [[n, -n] for n in numbers], "a": numbers / 7, "r": numbers, "p": 0.5}
    pd.DataFrame(log).to_parquet(tmp_path / "log.parquet")
    result = import_logs(
        tmp_path / "log.parquet",
        tmp_path / "out",
        obs="x",
        action="a",
        reward="r",
        prob="p",
        episode_steps=20,
    )
    table = pd.read_parquet(tmp_path / "out")
    assert (result.episodes, result.action_space) == (3, Box(0, 7, (1,)))
    assert table["t"].tolist() == [n % 20 for n in range(49)]
    assert np.vstack(table["new_obs"])[:, 0].tolist() == [*range(1, 50)]
    assert np.flatnonzero(table["truncateds"]).tolist() == [19, 39, 48]
    assert set(table["action_logp"]) == {np.log(0.5)}


def late_thermostat(observation):
    return int(observation[0] < 58.5)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.extended
def test_from_a_csv_through_a_clone_to_a_policy_that_beats_the_rule(
    private_ray, tmp_path, learning_seed
):
    rng, rows = np.random.default_rng(learning_seed), []
    for day in range(300):
        level = 60 + rng.uniform(-3, 3)
        for _ in range(10):
            before, is_on = level, late_thermostat([level])
            level += is_on - 0.5
            rows.append((day, before, ["OFF", "ON"][is_on], -abs(level - 60)))
        rows.append((day, level, None, None))
    pd.DataFrame(rows, columns=["day", "level", "heater", "reward"]).to_csv(tmp_path / "log.csv")
    import_logs(
        tmp_path / "log.csv",
        tmp_path / "steps",
        obs="level",
        action="heater",
        reward="reward",
        episode="day",
    )
    cloned = train(
        algo="bc",
        recording=tmp_path / "steps",
        out=tmp_path / "clone",
        max_steps=10_000,
        seed=learning_seed,
    )
    assert cloned["mean_return"] is None
    settings = {"serving": "tests.training.plants:Tank", "algo": "ppo", "seed": learning_seed}
    train(init_from=tmp_path / "clone", out=tmp_path / "tuned", max_steps=12_000, **settings)
    rule, clone, tuned = (
        evaluate(p, plants.Tank, range(50))
        for p in (late_thermostat, tmp_path / "clone", tmp_path / "tuned")
    )
    print(rule.mean_return.mean, clone.mean_return.mean, tuned.mean_return.mean)
    assert clone.mean_return.mean == pytest.approx(rule.mean_return.mean, rel=0.1)
    assert tuned.minus(rule).low > 0


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["bc", "marwil", "cql"])
@pytest.mark.extended("cql", "marwil")
def test_an_offline_algorithm_learns_on_the_envs_scale_and_is_exported(private_ray, tmp_path, algo):
    levels = np.random.default_rng(0).choice([1000, 1010], 2000)
    log = {"level": levels, "valve": np.where(levels > 1005, 0.6, 0.2), "reward": 0}
    pd.DataFrame(log).to_csv(tmp_path / "log.csv")
    options = {"obs": "level", "action": "valve", "reward": "reward", "episode_steps": 20}
    import_logs(
        tmp_path / "log.csv",
        tmp_path / "steps",
        spaces=(Box(0, 2, (1,)), Box(0, 2000, (1,))),
        **options,
    )
    train(algo=algo, recording=tmp_path / "steps", out=tmp_path / "run", max_steps=8000)
    Policy.load(tmp_path / "run").export(tmp_path / "policy.onnx")
    policy = Policy.load(tmp_path / "policy.onnx")
    assert [policy.act([level])[0] for level in (1000, 1010)] == pytest.approx([0.2, 0.6], abs=0.1)


def numbered(tmp_path, times):
    rows = "".join(f"{time},a,{i},OFF,1,0\n" for i, time in enumerate(times))
    return imported(tmp_path, HEADER + rows, ends_are_terminal=True)


@pytest.mark.parametrize("step", [1, -1])
def test_the_hour_that_comes_twice_in_autumn_is_not_shuffled(tmp_path, step):
    clocks = ["01:30", "02:00", "02:40", "02:10", "02:50", "03:00", "05:00", "06:00"]
    with pytest.raises(ConfigurationError, match="an hour comes twice"):
        numbered(tmp_path, [f"25.10.2026 {each}" for each in clocks][::step])
    zoned = [f"2026-10-25T{each}+0{2 if i < 3 else 1}:00" for i, each in enumerate(clocks)]
    assert np.hstack(numbered(tmp_path, zoned[::step])["obs"]).tolist() == [*range(8)][::step]


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, 10**9])
def test_times_in_any_unit_keep_their_order(tmp_path, unit):
    elapsed = numbered(tmp_path, [20 * i * unit for i in range(8)])
    assert np.hstack(elapsed["obs"]).tolist() == list(range(8))
    unix = numbered(tmp_path, [(1_800_000_000 + i) * unit for i in range(3)])
    assert (unix["time"] - 1_800_000_000).tolist() == pytest.approx([0, 1, 2], abs=1e-5)


def test_columns_go_to_the_keys_that_they_are_named_after(tmp_path):
    text, number = "Temp (°C),flow_1,flow_2,x,mode,comfort\n60,1,2,3,OFF,1\n", Box(0, 99, (1,))
    spaces = gym.spaces.Discrete(2), gym.spaces.Dict(temp=number, flow=Box(0, 99, (2,)))
    spaces = spaces[0], gym.spaces.Dict(dict(spaces[1]))  # Built from a dict, it sorts its keys.
    options = {"spaces": spaces, "episode": None, "time": None, "terminated": None}
    options["ends_are_terminal"] = True
    (seen,) = imported(tmp_path, text, obs="Temp (°C),flow_1,flow_2", **options)["obs"]
    assert (seen["temp"].tolist(), seen["flow"].tolist()) == ([60], [1, 2])
    with pytest.warns(ExternalEnvWarning, match=r"x, flow_1, flow_2 fill observation\['flow'\]"):
        imported(tmp_path, text, obs="x,flow_1,flow_2", **options)


def test_a_correct_log_passes_the_data_rules(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for episode in range(100):
        level = rng.uniform(3, 8)
        for t in range(12):  # The cost fades to 0, and the last observation is not logged.
            push = min(level, rng.uniform(0.8, 1))
            rows.append(f"{t},{episode},{level + rng.normal(0, 0.1)},{push},{push - level},0\n")
            level -= push
    imported(tmp_path, HEADER + "".join(rows))
    statuses = {r.rule: r.status.value for r in check_recording(tmp_path / "out 0").results}
    assert (statuses["rewards-present"], statuses["last-observation"]) == ("passed", "passed")
