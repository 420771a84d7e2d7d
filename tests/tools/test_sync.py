"""scripts/sync.py, and the sameness of the scripts that it guards."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

from rightnet.tools.sync import command as sync

ROOT = Path(__file__).resolve().parents[2]


def read(folder):
    return {file: (folder / file).read_text(encoding="utf-8") for file in sync.EVERY}


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), encoding="utf-8")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A checkout's plumbing/, and three of its scripts."""
    scripts = ("ppo.py", "ppo_lstm.py", "sac.py")
    shared = [(tuple(file for file in files if file in scripts), names) for files, names in sync.COMMON]
    monkeypatch.setattr(sync, "COMMON", [row for row in shared if row[0]])
    monkeypatch.setattr(sync, "EVERY", scripts)
    shutil.copytree(ROOT / "plumbing", tmp_path / "plumbing")
    for script in ROOT.glob("*.py"):
        shutil.copy(script, tmp_path)
    return tmp_path


def run(folder, *flags):
    sync.main(["--root", str(folder), *flags])


def test_the_scripts_are_in_sync(capsys):
    sync.main([])
    assert "identical" in capsys.readouterr().out


def test_a_difference_between_lessons_is_shown_and_nothing_is_written(folder, capsys):
    edit(folder / "ppo_lstm.py", "errors.mean() / 2", "errors.mean() / 3")
    before = read(folder)
    with pytest.raises(SystemExit, match="the scripts differ"):
        run(folder)
    assert "errors.mean() / 3" in capsys.readouterr().out and read(folder) == before


def test_a_lessons_change_is_copied_to_the_siblings_that_share_it(folder):
    before = read(folder)
    edit(folder / "ppo_lstm.py", "errors.mean() / 2", "errors.mean() / 3")
    run(folder, "--from", "ppo_lstm.py")
    assert "errors.mean() / 3" in read(folder)["ppo.py"] and read(folder)["sac.py"] == before["sac.py"]
    edit(folder / "ppo.py", "errors.mean() / 3", "errors.mean() / 2")
    run(folder, "--from", "ppo.py")
    assert read(folder) == before


def test_copying_still_fails_on_a_difference_that_the_source_cannot_settle(folder):
    edit(folder / "ppo_lstm.py", "errors.mean() / 2", "errors.mean() / 3")
    with pytest.raises(SystemExit, match="the scripts differ"):
        run(folder, "--from", "sac.py")


def test_a_missing_definition_is_named(folder):
    edit(folder / "ppo_lstm.py", "def ppo_loss", "def renamed")
    with pytest.raises(SystemExit, match=r"ppo_lstm\.py does not define ppo_loss"):
        run(folder)


@pytest.mark.parametrize("file", ["sac.py", "plumbing/files.py"])
def test_a_stale_script_fails_the_check_which_says_where_to_edit(folder, capsys, file):
    edit(folder / file, "acquire(timeout=0)", "acquire(timeout=1)")
    before = read(folder)
    with pytest.raises(SystemExit, match=r"stale: run `python scripts/sync.py --write`"):
        run(folder)
    assert "sac.py is stale: the place to edit is plumbing/files.py" in capsys.readouterr().out
    assert read(folder) == before


def test_from_does_not_overwrite_a_change_below_the_marker(folder):
    edit(folder / "sac.py", "acquire(timeout=0)", "acquire(timeout=1)")
    with pytest.raises(SystemExit, match="differ in claim_folder"):
        run(folder, "--from", "sac.py")
    assert "acquire(timeout=1)" in read(folder)["sac.py"]


def test_a_new_helper_takes_one_edit_and_reaches_only_the_scripts_that_use_it(folder):
    before = read(folder)
    helpers = "def middle(x):\n    return statistics.median(x)\n\n\ndef unused():\n    return bisect.bisect\n\n\n"
    edit(
        folder / "plumbing/progress.py", "class Progress", f"import bisect\nimport statistics\n{helpers}class Progress"
    )
    edit(folder / "plumbing/progress.py", "sum(values) / len(values)", "middle(values)")
    run(folder, "--write")
    assert read(folder) | {"sac.py": before["sac.py"]} == before
    script = runpy.run_path(folder / "sac.py")
    assert script["middle"]([1, 2, 9]) == 2 and not {"unused", "bisect"} & script.keys()
    assert not script["describe_source"]()["edited"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def play(", "def require(", r"sac\.py and .*errors\.py both define require"),
        ("class Replay:", "PAUSE = time.sleep\nclass Replay:", "the lesson of sac.py uses time: import it"),
        ("# The algorithm ends here", "# The end", "sac.py has no line that begins with"),
    ],
)
def test_a_lesson_that_cannot_be_joined_to_the_plumbing_is_refused(folder, old, new, message):
    edit(folder / "sac.py", old, new)
    with pytest.raises(SystemExit, match=message):
        run(folder, "--write")


@pytest.mark.parametrize("file", sync.EVERY)
def test_a_script_imports_no_plumbing(file):
    assert not re.search(r"^\s*(from|import) (\.|plumbing|rightnet)", (ROOT / file).read_text("utf-8"), re.MULTILINE)


def test_the_table_lists_all_that_the_lessons_repeat():
    plain, memory = (sync.Script(ROOT / file) for file in ("ppo.py", "ppo_lstm.py"))
    lesson = sync.definitions(sync.split_script(ROOT / "ppo.py")[0])
    repeated = {name for name in lesson.keys() & memory.places.keys() if plain.text(name) == memory.text(name)}
    listed = {name for files, names in sync.COMMON if "ppo.py" in files for name in names.split()}
    assert repeated - listed <= {"ALIASES"}


def test_the_memory_lessons_differ_only_above_their_agents():
    first, *others = (re.split("# -+ Agent -+", sync.split_script(ROOT / file)[0])[1] for file in sync.MEMORY)
    assert others == [first] * 3
