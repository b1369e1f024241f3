import shutil

import pytest

import orchestrator
from tests.support.darknet import OFFICIAL_CFGS, write_weights
from tests.support.data import DATA, needs_data
from tests.support.requirements import require_rtx, slow


@needs_data
@pytest.mark.parametrize("family", OFFICIAL_CFGS)
@slow
def test_tensorrt_rtx_builds_it(project, orchestrate_home, family):
    require_rtx()
    (project / "models").mkdir()
    write_weights(shutil.copy(DATA / f"darknet/cfg/{family}.cfg", project / f"models/{family}.cfg"))

    [result] = orchestrator.build(f"{family}-416", "rtx")

    assert result.engine == project / "engines" / "rtx" / f"{family}-416.trt", result.error
    assert 0.45 < result.engine.stat().st_size / OFFICIAL_CFGS[family] < 0.8, "FP16 weights"
    assert [tensor.name for tensor in result.manifest.engine.tensors] == ["input", "detections"]
    for folder in (project, orchestrate_home):  # Each model leaves about a gigabyte.
        shutil.rmtree(folder)
