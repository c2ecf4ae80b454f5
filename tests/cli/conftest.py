import pytest

from sparsekit.cli.main import main
from sparsekit.report import benchmark


@pytest.fixture
def command(capsys, monkeypatch, brief):
    monkeypatch.setattr(benchmark, "ROUNDS", 2)

    def call(line, *more):
        try:
            status = main([*line.split(), *map(str, more)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return call
