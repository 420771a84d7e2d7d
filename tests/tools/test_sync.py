"""scripts/sync.py, and the sameness of the scripts that it guards."""

import ast
import re
import shutil
from pathlib import Path

import pytest

from scripts import sync

ROOT = Path(__file__).resolve().parents[2]


def read(folder):
    return {file: (folder / file).read_text(encoding="utf-8") for file in sync.EVERY}


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), encoding="utf-8")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Small scripts: all have `LIMIT` and `Shared`, those with memory have `step`, and each has its own `own`."""
    monkeypatch.setattr(sync, "COMMON", [(sync.EVERY, "LIMIT Shared"), (sync.MEMORY, "step")])
    for file in sync.EVERY:
        step = "state" if file in sync.MEMORY else "None"
        text = "LIMIT: int = 1\n\n@dataclass\nclass Shared:\n    x = 0  # γ\n\n"
        text += f"def own():\n    return {file!r}\n\ndef step():\n    return {step}\n"
        (tmp_path / file).write_text(text, encoding="utf-8")
    return tmp_path


def test_the_scripts_are_in_sync(capsys):
    sync.main([])
    assert "identical" in capsys.readouterr().out


@pytest.mark.parametrize("file", ["ppo.py", "ppo_trxl.py"])
@pytest.mark.parametrize(("old", "new"), [("int = 1", "int = 2"), ("@dataclass", "@other"), ("# γ", "# λ")])
def test_a_difference_is_shown_and_nothing_is_written(folder, capsys, file, old, new):
    edit(folder / file, old, new)
    before = read(folder)
    with pytest.raises(SystemExit, match="the scripts differ"):
        sync.main(["--root", str(folder)])
    shown = capsys.readouterr().out
    assert file in shown and old in shown and new in shown
    assert read(folder) == before


def test_changes_are_copied_to_the_siblings_that_share_them(folder):
    changes = [("int = 1", "int = (\n    2\n)"), ("return state", "state += 1\n    return state")]
    expected = read(folder)
    for old, new in changes:
        edit(folder / "ppo_mamba.py", old, new)
        expected = {file: text.replace(old, new) for file, text in expected.items()}
    sync.main(["--root", str(folder), "--from", "ppo_mamba.py"])
    assert read(folder) == expected


def test_copying_still_fails_on_a_difference_that_the_source_cannot_settle(folder):
    edit(folder / "ppo_mamba.py", "return state", "return 0")
    with pytest.raises(SystemExit, match="the scripts differ"):
        sync.main(["--root", str(folder), "--from", "ppo.py"])


def test_a_missing_definition_is_named(folder):
    edit(folder / "ppo_trxl.py", "def step", "def renamed")
    with pytest.raises(SystemExit, match=r"ppo_trxl\.py does not define step"):
        sync.main(["--root", str(folder)])


def test_a_change_to_a_real_script_is_undone_exactly(tmp_path):
    for file in sync.EVERY:
        shutil.copy(ROOT / file, tmp_path)
    edit(tmp_path / "ppo_trxl.py", "def ppo_loss(", "@changed\ndef ppo_loss(")
    sync.main(["--root", str(tmp_path), "--from", "ppo.py"])
    assert read(tmp_path) == read(ROOT)


def test_the_table_lists_all_that_the_scripts_repeat():
    plain, memory = (sync.Script(ROOT / file) for file in ("ppo.py", "ppo_lstm.py"))
    repeated = {name for name in plain.places.keys() & memory.places.keys() if plain.text(name) == memory.text(name)}
    listed = {name for files, names in sync.COMMON if "ppo.py" in files for name in names.split()}
    assert repeated - listed <= {"ALIASES"}


def test_the_memory_scripts_differ_only_in_docstring_arguments_and_core():
    def the_rest(file):
        script = sync.Script(ROOT / file)
        lines = script.lines
        docstring = slice(0, ast.parse("".join(lines)).body[0].end_lineno)
        core = slice(*(n for n, line in enumerate(lines) if re.match("# -+ (Core|Agent) -+", line)))
        for own in (core, script.places["ALIASES"], script.places["Args"], docstring):  # from the bottom up
            del lines[own]
        return lines

    first, *others = map(the_rest, sync.MEMORY)
    for other in others:
        assert other == first
