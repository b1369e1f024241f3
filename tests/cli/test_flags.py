"""The flags that commands share."""

import typer.main

from orchestrator.cli.app import app
from orchestrator.cli.common import run_app
from orchestrator.options import Options
from tests.support.darknet import write_model


def option_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    return {
        tuple(each.opts): (each.metavar, each.is_flag, each.multiple)
        for each in parameters
        if each.name in Options.model_fields
    }


def test_check_accepts_every_build_option_that_build_does(tmp_path, monkeypatch, capsys):
    assert ("--max-drop",) in option_flags("build")
    assert option_flags("check") == option_flags("build")

    monkeypatch.chdir(tmp_path)
    write_model(tmp_path)
    assert run_app(app, ["check", "-m", "tiny", "--max-drop", "2"]) == 0
    assert run_app(app, ["check", "-m", "tiny", "--max-drop", "101"]) == 2
    assert "--max-drop cannot be 101" in capsys.readouterr().err
