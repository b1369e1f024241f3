"""Recognising a project in another checkout."""

import subprocess

from orchestrator.config.load import Config
from orchestrator.fleet.project import Project


def git(folder, *arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    subprocess.run(["git", "-C", folder, *identity, *arguments], check=True, capture_output=True)


def repository(folder, origin):
    folder.mkdir()
    git(folder, "init")
    git(folder, "remote", "add", "origin", origin)
    for text in (origin, ""):
        (folder / "orchestrate.toml").write_text(text)
        git(folder, "add", ".")
        git(folder, "commit", "-m", "Change")
    return project_in(folder)


def project_in(folder):
    return Project(Config(folder / "orchestrate.toml"))


def test_clones_share_a_mark_and_other_repositories_do_not(tmp_path):
    first = repository(tmp_path / "first", "git@example.invalid:vision/gates.git")
    other = repository(tmp_path / "other", "git@example.invalid:vision/kiosks.git")
    git(tmp_path, "clone", "first", "clone")
    git(tmp_path, "clone", "--depth=1", f"file://{tmp_path}/first", "shallow")
    with_token = "https://ci:token@example.invalid/vision/gates"
    git(tmp_path / "shallow", "remote", "set-url", "origin", with_token)

    candidates = [project_in(tmp_path / "clone"), project_in(tmp_path / "shallow"), other]
    assert [bool(set(first.marks) & set(each.marks)) for each in candidates] == [True, True, False]
    assert candidates[1].history_mark is None


def test_the_commit_says_when_a_tracked_file_has_changed(tmp_path):
    clean = repository(tmp_path / "first", "elsewhere").commit
    (tmp_path / "first" / "orchestrate.toml").write_text("# edited")
    assert (len(clean), project_in(tmp_path / "first").commit) == (40, f"{clean}-dirty")
