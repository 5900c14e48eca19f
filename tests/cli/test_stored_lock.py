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
