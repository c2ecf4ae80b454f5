import pytest

from sparsekit.cli.main import main
from sparsekit.report.bench import layer


@pytest.fixture
def command(capsys, monkeypatch, brief):
    monkeypatch.setattr(layer, "ROUNDS", 2)

    def call(line, *more):
        try:
            status = main([*line.split(), *map(str, more)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return call
