"""Pruning, and importing timing caches."""

import zipfile

import pytest

from orchestrator.errors import InputError
from orchestrator.store.engines import Store
from orchestrator.store.search import prunable
from tests.support.disks import filled, small_disk
from tests.support.stores import add_engine


def test_a_full_disk_can_be_pruned(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        store = Store(disk)
        add_engine(store, day=1)
        new = add_engine(store, day=2)
        with filled(disk):
            for entry in list(prunable(store, 1, 0)):
                store.remove(entry.folder)
        assert store.entries() == [new]


def test_a_folder_that_is_no_entry_is_not_the_stores_to_prune(tmp_path):
    """With ORCHESTRATE_HOME at a project, its published engines lie among the entries."""
    (tmp_path / "engines" / "agx-orin@6.2").mkdir(parents=True)
    assert list(prunable(Store(tmp_path), 0, 0)) == []


@pytest.mark.parametrize("other", [{"path": "/other/yolov4.cfg"}, {"precision": "int8"}])
def test_a_namesake_supersedes_nothing(tmp_path, other):
    store = Store(tmp_path)
    add_engine(store, day=1)
    add_engine(store, day=2, **other)
    assert list(prunable(store, 1, 0)) == []


def test_a_damaged_timing_archive_is_bad_input(tmp_path):
    path = tmp_path / "t.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{'a' * 12}/{'b' * 16}.cache", bytes(range(256)) * 9)
    content = bytearray(path.read_bytes())
    content[65:70] = b"\xff" * 5
    path.write_bytes(content)
    with pytest.raises(InputError, match="not an export"):
        Store(tmp_path).timing_caches.import_from(path)
