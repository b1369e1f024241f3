import re
import shlex

import pytest

import orchestrator


def test_a_pytorch_file_gets_the_command_that_exports_it(tmp_path):
    path = tmp_path / "it's $(best).pt"
    path.touch()
    with pytest.raises(orchestrator.InputError, match="is a PyTorch file") as caught:
        orchestrator.check(path)
    command = re.search("`(.*)`", caught.value.remedy)[1]
    assert shlex.split(command) == ["yolo", "export", f"model={path}", "format=onnx"]


def test_another_checkpoint_is_sent_to_pytorchs_exporter():
    with pytest.raises(orchestrator.InputError) as caught:
        orchestrator.check("net.pth")
    assert "torch.onnx.export" in caught.value.remedy
    assert "yolo" not in caught.value.remedy
