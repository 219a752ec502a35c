"""No command writes over a file of the user's."""

from pathlib import Path

import pytest

from iclscope.errors import UserError
from iclscope.outputs import BusyError, FolderKind, OutputFile, claim_folder


def visible(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


def test_a_file_is_replaced_only_by_a_result_of_the_same_cause(tmp_path):
    path = tmp_path / "out.csv"
    assert OutputFile(path, "january").write("first") is None
    assert OutputFile(path, "january").write("second") is None
    assert OutputFile(path, "february").write("third") == tmp_path / "out.earlier-1.csv"
    assert visible(tmp_path) == {"out.csv": "third", "out.earlier-1.csv": "second"}


def test_an_edit_is_refused_before_the_work_and_kept_if_made_during_it(tmp_path):
    output = OutputFile(tmp_path / "out.csv")
    output.write("ours")
    output.check()
    output.path.write_text("edited")
    with pytest.raises(UserError, match="was edited"):
        output.check()
    output.remove()
    output.write("ours again")
    assert visible(tmp_path) == {"out.csv": "ours again", "out.earlier-1.csv": "edited"}
    output.remove()
    assert visible(tmp_path) == {"out.earlier-1.csv": "edited"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "theirs"),
    [
        ("run grok --out mine", "mine/report.html"),
        ("run grok --out mine", "mine/config.yaml"),
        ("sweep grok seed=0,1 --out mine", "mine/runs.html"),
        ("sweep grok seed=0,1 --out mine", "mine/sweep.json"),
        ("export ginc --out mine", "mine/concepts.json"),
        ("reproduce theorem-1 --out mine", "mine/theorem-1/report.html"),
        ("reproduce theorem-1 --out mine", "mine/theorem-1/result.json"),
        ("theory linear --dim 20 --out mine", "mine/linear.pdf"),
    ],
)
def test_a_command_leaves_a_users_file_of_the_same_name_alone(refusal, command, theirs):
    Path(theirs).parent.mkdir(parents=True)
    Path(theirs).write_text('{"mine": 1}')
    assert "mine" in refusal(*command.split())
    assert Path(theirs).read_text() == '{"mine": 1}'


def test_a_folder_is_held_against_others_and_keeps_no_lock_afterwards(tmp_path):
    kind = FolderKind("empty")
    with claim_folder(tmp_path, kind):
        with pytest.raises(BusyError), claim_folder(tmp_path, kind):
            pass
        with pytest.raises(BusyError), claim_folder(tmp_path, kind):
            pass  # The refused writer did not take the lock away.
    with pytest.raises(ZeroDivisionError), claim_folder(tmp_path, kind):
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())
