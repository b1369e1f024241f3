"""What the rest of the program takes from an option's one declaration."""

from pathlib import Path
from typing import get_args

from orchestrator.job_format import BuildSpec, OnnxSource
from orchestrator.options import OPTIONS, Options


def test_no_path_is_part_of_a_key():
    """Moving a project would rebuild it, and editing the file would not."""
    paths = [name for name, f in Options.model_fields.items() if Path in get_args(f.annotation)]
    assert paths
    assert [name for name in paths if OPTIONS[name].key == "value"] == []


def test_a_job_gets_the_builders_options_and_no_others():
    options = Options(precision="fp32", optimization_level=2, tactic_sources="cudnn", via="lab")
    job = BuildSpec(
        generation="trt8",
        tensorrt="8.6.1",
        has_gpu=True,
        source=OnnxSource(file="in/model.onnx", tail=None),
        options=options,
        workspace_mib=256,
        dla=None,
        profile={},
        fp32_tensors=[],
        plugins=[],
        timing_caches=[],
        feeds=[],
    ).to_json()
    assert (job["precision"], job["optimization_level"]) == ("fp32", 2)
    assert (job["tactic_sources"], job["measure_latency"]) == (["cudnn"], False)
    assert not {"options", "via"} & set(job)
