import shutil
from pathlib import Path

from fedtypes.cli import main


def test_the_stored_lock_file_of_version_1_holds_its_signatures(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parent / "stored", tmp_path / "project")
    command = ["check", str(folder), "--lock", str(folder / "version_1.lock")]
    assert main(command) == 0

    source = folder / "rounds.py"
    source.write_text(source.read_text().replace('"total"', '"sum"'))
    assert main(command) == 1
    assert "breaking change" in capsys.readouterr().out


def test_the_stored_lock_file_of_version_2_holds_what_is_sent(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parent / "stored", tmp_path / "project")
    command = ["check", str(folder), "--lock", str(folder / "version_2.lock")]
    assert main(command) == 0

    source = folder / "rounds.py"
    source.write_text(source.read_text().replace("federated_sum", "federated_max"))
    assert main(command) == 1
    assert "flows: + readings -> server: plain, by federated_max" in capsys.readouterr().out
