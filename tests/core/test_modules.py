"""The user's modules are forgotten after a run, and libraries are not, wherever they are installed."""

import importlib
import sys

from fedtypes.core.modules import importable


def test_a_library_outside_site_packages_is_imported_only_once(tmp_path, monkeypatch):
    project, target = tmp_path / "project", tmp_path / "project" / "vendor"
    (target / "a_library-1.0.dist-info").mkdir(parents=True)
    (target / "a_library.py").write_text("")
    (project / "a_model.py").write_text("import a_library")
    monkeypatch.syspath_prepend(target)
    with importable(project):
        library = importlib.import_module("a_model").a_library
    assert "a_model" not in sys.modules and sys.modules.pop("a_library") is library
