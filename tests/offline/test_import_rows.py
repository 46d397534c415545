"""Every row of a log becomes one step or is counted, and no doubtful reading is chosen."""

import gzip
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from typer.testing import CliRunner

from external_env import ConfigurationError, ExternalEnvWarning
from external_env.cli import app
from external_env.offline import Recording, import_logs
from external_env.offline._import import tables


def log(header, *columns):
    """A table with these columns, and by default an action of 0 and a reward of 1."""
    missing = [name for name in "ar" if name not in header.split(";")]
    rows = [[*row, *("ar".index(name) for name in missing)] for row in zip(*columns, strict=True)]
    return "".join(";".join(map(str, row)) + "\n" for row in [[header, *missing], *rows])


@pytest.fixture
def run(tmp_path):
    """Imports a table, or a dict of them by name. Returns the result and each episode's ``x``."""
    numbers = itertools.count()

    def run(files, **options):
        folder = tmp_path / f"it's [{next(numbers)}]"
        for name, text in (files if isinstance(files, dict) else {"log.csv": files}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            data = text.encode()
            (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        defaults = {"obs": "x", "action": "a", "reward": "r", "ends_are_terminal": True}
        result = import_logs(folder, folder / "out", **defaults | options)
        episodes = list(Recording(folder / "out").episodes())
        assert result.rows - sum(result.rows_left_out.values()) == sum(map(len, episodes))
        return result, [[np.ravel(step["obs"])[0] for step in each] for each in episodes]

    return run


@pytest.mark.parametrize(("line", "count"), [(12, 20), (12, 5000), (2, 5000)])
@pytest.mark.parametrize("later", ["ok", 'closed"', '"closed"'])
def test_a_stray_quote_is_refused_with_its_line(run, line, count, later):
    notes = ["ok"] * (line - 2) + ['"door left open', "ok", later] + ["long" * 500] * count
    files = {"1.csv": log("x", "12"), "2.csv": log("x;note", range(len(notes)), notes)}
    with pytest.raises(
        ConfigurationError, match=f"line {line}, has a cell that starts with a quote"
    ):
        run(files)


@pytest.mark.parametrize(
    ("x", "r", "decimal", "values"),
    [
        (["980", "1.250", "12.400"], "111", ",", [980, 1250, 12400]),
        (["980", "1.250", "12.400"], ["0,5", 1, 1], ".", [980, 1.25, 12.4]),
        (["19,125", "20"], [0.5, 1], ",", [19.125, 20]),
        (["19,125", "20"], [0.5, 1], ".", [19125, 20]),
    ],
)
def test_numbers_with_two_readings_need_the_decimal_mark(run, x, r, decimal, values):
    with pytest.raises(ConfigurationError, match=r"line \d, column 'x'.*'\.' if.*',' if it means"):
        run(log("x;r", x, r))
    assert run(log("x;r", x, r), decimal=decimal)[1] == [pytest.approx(values)]


def test_a_later_file_shows_how_to_read_the_first(run):
    files = {"1.csv": log("x;a", ["1.250"], ["ON"]), "2.csv": log("x;a", ["0,5"], ["OFF"])}
    result, episodes = run(files)
    assert (episodes, result.labels) == ([[1250], [0.5]], {"a": ["OFF", "ON"]})
    with pytest.raises(ConfigurationError, match=r"3\.csv, line 2.*same decimal mark"):
        run(files | {"3.csv": log("x;a", ["0.5"], ["ON"])})
    with pytest.raises(ConfigurationError, match=r"1\.csv, line 2.*same decimal mark"):
        run({"1.csv": log("x", ["1.250", "0.5"])}, decimal=",")


@pytest.mark.parametrize(
    "times",
    [
        ["23:40", "23:50", "00:00", "00:10"],
        ["23:50", "00:00"],
        [f"{(8 + hour) % 24}:00" for hour in range(24)],
        ["12/31  23:00:00", "12/31  24:00:00", "01/01  01:00:00"],
    ],
)
def test_times_that_start_over_are_refused(run, times):
    with pytest.raises(ConfigurationError, match="without a whole date"):
        run(log("x;t", range(len(times)), times), time="t")


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (["08:00", "08:10", "08:20"], {}),
        (["3/12/2026 11:00 PM", "3/13/2026 12:00 AM", "3/13/2026 1:00 AM"], {}),
        (["30.03.2026", "31.03.2026", "01.04.2026"], {}),
        ([" 01/31  23:00:00", " 01/31  24:00:00", " 02/01  01:00:00"], {}),
        (["02/28 24:00:00", "02/29 24:00:00", "03/01 24:00:00"], {}),
        (["31/12/25 23:50", "01/01/26", "01/01/26 00:10"], {}),
        (["25/12/31", "26/01/01", "26/01/02"], {"time_format": "%y/%m/%d"}),
        (["9h 31.1.2026", "9h 1.2.2026", "9h 2.2.2026"], {"time_format": "%Hh %d.%m.%Y"}),
        (["13.03.2026;23:50", "14.03.2026;00:00", "14.03.2026;00:10"], {"time": "t,u"}),
        (["20260331;23:50", "20260401;00:00", "20260401;00:10"], {"time": "t,u"}),
        (["2026-03-13;9", "2026-03-13;10", "2026-03-14;0"], {"time": "t,u"}),
        (["2026033122", "2026033123", "2026040100"], {"max_gap": 3600}),
        (["20260331 235000", "20260401 000000", "20260401 001000"], {}),
        (["20260331_2350", "20260401_0000", "20260401_0010"], {}),
        (["20260331T235000Z", "20260401T000000Z", "20260401T001000Z"], {}),
        (["2026033159", "2026033160", "2026033161"], {"max_gap": 1}),
        (["9;2", "9;10", "10;1"], {"time": "t,u"}),
    ],
)
def test_rows_are_sorted_by_their_true_time(run, times, options):
    header = "x;t;u" if "time" in options else "x;t"
    assert run(log(header, [2, 1, 0], times[::-1]), **{"time": "t"} | options)[1] == [[0, 1, 2]]


def test_rows_that_share_a_time_keep_the_order_of_a_sorted_file(run):
    result, episodes = run(log("x;t", [5, 4, 3], [1, 1, 2]), time="t")
    assert episodes == [[5, 4, 3]]
    assert "line 3" in result.notes[0]
    with pytest.raises(ConfigurationError, match="same episode and time"):
        run(log("x;t", [3, 4, 5], [2, 1, 1]), time="t")


def episode_one(x, t):
    return log("x;t;e", x, t, [1] * len(x))


@pytest.mark.parametrize("later", [[0, 2, 4], [1, 3, 5]])
def test_two_runs_with_one_name_are_not_interleaved(run, later):
    files = {"a.csv": episode_one([0, 1, 2], [0, 2, 4]), "b.csv": episode_one([7, 8, 9], later)}
    with pytest.raises(ConfigurationError, match=r"a\.csv, line \d.*b\.csv.*files separate"):
        run(files, episode="e", time="t")
    assert run(files, episode="e", time="t", across_files="separate")[1] == [[0, 1, 2], [7, 8, 9]]


@pytest.mark.parametrize("first", [range(4), range(3), range(1, 4), range(6)])
def test_exports_that_overlap_give_each_step_once_or_are_refused(run, first):
    second = range(2 * (0 in first), 6)
    files = {"a.csv": episode_one(first, first), "b.csv": episode_one(second, second)}
    for options in {"episode": "e"}, {"across_files": "join"}:
        assert run(files, time="t", **options)[1] == [[*range(6)]]
    for options in {"episode": "e"}, {"time": "t"}, {}:
        with pytest.raises(ConfigurationError, match="seem to overlap"):
            run(files, **options)


def test_episode_numbers_that_start_over_in_each_file_need_an_answer(run):
    files = {f"{n}.csv": log("x;e", range(4 * n, 4 * n + 4), "1122") for n in (0, 1)}
    with pytest.raises(ConfigurationError, match="may not follow each other"):
        run(files, episode="e")
    assert run(files, episode="e", across_files="separate")[1] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert run(files, episode="e", across_files="join")[1] == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_numbered_files_are_read_in_their_natural_order(run, tmp_path):
    files = {f"log{n}.csv": episode_one([n], [n]) for n in range(1, 12)}
    assert run(files)[1] == [[n] for n in range(1, 12)]
    result, episodes = run(files, episode="e")
    assert episodes == [[*range(1, 12)]]
    options = {"obs": "x", "action": "a", "reward": "r", "episode": "e"}
    assert import_logs(sorted(result.files), tmp_path / "glob", **options).files == result.files
    backwards = result.files[::-1]
    assert import_logs(backwards, tmp_path / "by hand", **options).files == backwards


def test_a_folder_gives_every_log_once_and_lists_the_rest(run):
    logs = ["log.csv.2.gz", "log.csv.1", "log.csv"]
    files = {name: episode_one([n], [n]) for n, name in enumerate(logs)}
    files |= dict.fromkeys(
        ["log.xlsx", ".ipynb_checkpoints/log.csv", "log.csv.bak"], files[logs[0]]
    )
    result, episodes = run(files | {"new.csv": ""}, episode="e", time="t")
    assert episodes == [[0, 1, 2]]
    left_out = {each.name for each in result.files_left_out}
    assert left_out == {"log.xlsx", ".ipynb_checkpoints", "log.csv.bak", "new.csv"}
    with pytest.raises(ConfigurationError, match="name the oldest file first"):
        run(files, episode="e")


@pytest.mark.parametrize(
    ("times", "options", "lengths"),
    [
        ([0, 600, 1200, 8e6, 8e6 + 600], {}, [2, 2]),
        ([0, 600, 1200, 8e6, 8e6 + 600], {"max_gap": np.inf}, [5]),
        ([0, 1, 4, 5, 11, 12], {}, [6]),
        ([0, 1, 4, 5, 11, 12], {"max_gap": 3}, [3, 2]),
        ([*range(20), *range(21, 25)], {}, [19, 4]),
    ],
)
def test_an_episode_is_cut_at_a_gap(run, times, options, lengths):
    result, episodes = run(log("x;t", range(len(times)), times), time="t", **options)
    assert list(map(len, episodes)) == lengths
    assert [f"after {result.files[0]}, line {lengths[0] + 2})" in n for n in result.notes] == [
        True
    ] * (len(lengths) - 1)


def test_an_episode_with_a_slower_rate_is_not_cut(run):
    times, names = [*range(50), 0, 60, 120], ["fast"] * 50 + ["slow"] * 3
    assert run(log("x;t;e", times, times, names), time="t", episode="e")[0].episodes == 2


@pytest.mark.parametrize(
    ("rows", "options", "steps"),
    [
        ("0,0,1,,,5\n1,0,1,,,6\n", {}, [(0, 1, "truncated")]),
        ("0,0,1,,,5\n1,0,1,,,6\n", {"next_obs": "y"}, [(0, 5, ""), (1, 6, "truncated")]),
        ("0,0,1,,,5\n1,0,1,1,,6\n", {}, [(0, 1, ""), (1, 1, "terminated")]),
        ("0,0,1,,,5\n1,,,1,,\n2,0,1,,,\n", {}, [(0, 1, "terminated")]),
        ("0,0,1,,,\n1,0,1,,1,\n2,0,1,,,\n3,,,,,\n", {}, [(0, 1, "truncated"), (2, 3, "truncated")]),
        ("0,0,1,,,\n1,0,1,,1,\n", {"ends_are_terminal": True}, [(0, 1, "truncated")]),
    ],
)
def test_a_next_observation_is_never_made_up(run, rows, options, steps):
    flags = {"terminated": "end", "truncated": "cut", "ends_are_terminal": False}
    result, _ = run(f"x,a,r,end,cut,y\n{rows}", **flags | options)
    assert [
        (*s["obs"], *s["new_obs"], "terminated" * s["terminateds"] + "truncated" * s["truncateds"])
        for s in Recording(result.files[0].parent / "out")
    ] == steps


def test_whole_numbers_are_discrete_actions_or_draw_a_question(run):
    items = log("x;a;p", range(34), range(34), [0.03] * 34)
    assert run(items, prob="p")[0].action_space == Discrete(34)
    codes = log("x;a", range(3), [30, 10, 20])
    with pytest.raises(ConfigurationError, match="--labels 10,20,30"):
        run(codes)
    result, _ = run(codes, labels="10,20,30")
    assert result.action_space == Discrete(3)
    assert [s["actions"] for s in Recording(result.files[0].parent / "out")] == [2, 0, 1]


def test_words_are_discrete_in_any_alphabet(run):
    text = log("x;y;n;a", ["rain", "Sun", "RAIN"], ["b", "a", "c"], "789", ["heiß", "Ïç", "ВКЛ"])
    result, episodes = run(text, labels="вкл,Heiß,ïç")
    assert (result.observation_space, episodes) == (Discrete(2), [[0, 1, 0]])
    assert [s["actions"] for s in Recording(result.files[0].parent / "out")] == [1, 2, 0]
    assert run(text, obs="x,y")[0].observation_space == MultiDiscrete([2, 3])
    files = result.files[0], result.files[0].parent / "mixed"
    mixed = import_logs(*files, obs="x,n", action="a", reward="r").observation_space
    assert mixed == Tuple([Discrete(2), Box(-np.inf, np.inf, (1,))])


@pytest.mark.parametrize("shape", [(1000,), (84, 84)])
def test_wide_parquet_rows_keep_their_values(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(tables, "CELLS_AT_ONCE", 1000)
    frames = np.random.default_rng(0).integers(0, 256, (300, *shape), np.uint8)
    nested = pa.array(frames.ravel())
    for size in shape[::-1]:
        nested = pa.FixedSizeListArray.from_arrays(nested, size)
    times = pd.date_range("2026-03-29", periods=300, freq="min", tz="Europe/Berlin")[::-1]
    columns = {"x": nested, "a": pd.Categorical(["on"] * 300), "r": np.ones(300), "t": times}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    options = {"obs": "x", "action": "a", "reward": "r", "time": "t"}
    spaces = Discrete(1), Box(0, 255, shape, np.uint8)
    import_logs(tmp_path / "log.parquet", tmp_path / "out", spaces=spaces, **options)
    steps = list(Recording(tmp_path / "out"))
    assert np.array_equal([each["obs"] for each in steps], frames[:0:-1])
    assert np.array_equal([each["new_obs"] for each in steps], frames[-2::-1])
    assert steps[0]["time"] == times[-1].timestamp()


@pytest.mark.slow
def test_a_csv_file_may_have_a_thousand_columns(run):
    names = [f"x{i}" for i in range(1000)]
    assert run(log(";".join(names), *[[1, 2]] * 1000), obs=names)[1] == [[1, 2]]


def test_the_summary_adds_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "notes.txt").write_text("none")
    (tmp_path / "logs" / "a.csv").write_text("t,x,a,r\n1,1,0,1\n\n2,2,1,1\n2,2,1,1\n3,3,0,1\n")
    command = "import logs --out steps --obs x --action a --reward r --time t"
    lines = CliRunner().invoke(app, command.split()).output.splitlines()
    assert lines[0].startswith("Read 5 rows from 1 file: logs")
    assert "notes.txt" in lines[1]
    assert lines[2:6] == [
        "Left out 1 row: empty.",
        "Left out 1 row: a copy of another row.",
        "Left out 1 row: without a next observation.",
        "Wrote 2 steps in 1 episode to steps.",
    ]


@pytest.mark.parametrize("names", [["sum", "product", "sum"], ["Total"] * 3, ["a", "total", "b"]])
def test_a_row_of_data_is_not_taken_for_a_total(run, names):
    assert run(log("n;x", names, range(3)))[1] == [[0, 1, 2]]


@pytest.mark.parametrize("form", ["EUR {},50", "R$ {},50", "np.float32({}.5)", "tensor([{}.])"])
@pytest.mark.parametrize("header", ["x;a", "a;x"])
def test_a_number_with_letters_before_it_is_no_word(run, form, header):
    with pytest.raises(ConfigurationError, match=r"line 2.*must be a number"):
        run(log(header, map(form.format, [1, 2, 10]), range(3)))


def test_a_row_with_another_flag_is_no_copy(run):
    text = log("x;t;end", [0, 1, 1], [0, 1, 1], [0, 0, 1])
    assert run(text, time="t", terminated="end", ends_are_terminal=False)[1] == [[0, 1, 1]]


def test_copies_in_one_file_draw_a_note_since_its_clock_may_be_coarse(run):
    result, _ = run(log("x;t", "0011", ["08:00", "08:00", "08:01", "08:01"]), time="t")
    assert ["line 3" in each and "leave --time out" in each for each in result.notes] == [True]


def test_a_day_and_a_month_are_not_sorted_as_a_decimal_number(run):
    text = log("x;t", range(3), ["30.03", "31.03", "01.04"])
    with pytest.raises(ConfigurationError, match=r"line 4.*--time-format.*--decimal"):
        run(text, time="t")
    assert run(text, time="t", time_format="%d.%m")[1] == [[0, 1, 2]]
    assert run(text, time="t", decimal=".", max_gap=np.inf)[1] == [[2, 0, 1]]


def test_an_episode_that_is_both_1_and_1_point_0_draws_a_warning(run):
    with pytest.warns(ExternalEnvWarning, match=r"'1' and '1\.0' differ only"):
        run(log("x;e", range(2), ["1", "1.0"]), episode="e")


def import_parquet(tmp_path, columns, **options):
    table = {"x": [1.0, 2.0, 3.0], "a": [0, 1, 0], "r": [1.0, 1.0, 1.0]} | columns
    pyarrow.parquet.write_table(pa.table(table), file := tmp_path / "log.parquet")
    return import_logs(file, tmp_path / "out", obs="x", action="a", reward="r", **options)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"t": pa.array([0, 1000, 2000], pa.duration("ms"))}, {"time": "t", "max_gap": 2}),
        ({"e": [b"\xff\x01"] * 3}, {"episode": "e"}),
        ({"a": [[0.1, 0.2], [0.3, 0.4], None], "r": [1, 1, None]}, {}),
    ],
)
def test_parquet_may_hold_durations_binary_names_and_a_last_observation(tmp_path, columns, options):
    result = import_parquet(tmp_path, columns, **options)
    assert (result.steps, result.episodes) == (2, 1)


@pytest.mark.parametrize("x", [[[], [], []], [None, [1], [2]]])
def test_a_parquet_row_without_an_observation_is_refused(tmp_path, x):
    with pytest.raises(ConfigurationError, match="row 1, column 'x'"):
        import_parquet(tmp_path, {"x": x})


def test_a_compressed_file_may_be_named_in_capitals(tmp_path):
    (tmp_path / "LOG.CSV.GZ").write_bytes(gzip.compress(log("x", "12").encode()))
    assert import_logs(tmp_path, tmp_path / "out", obs="x", action="a", reward="r").steps == 1
