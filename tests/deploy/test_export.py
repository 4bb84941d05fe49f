import json
import sys

import numpy as np
import pytest
import torch
from tiny import owinca, tiny_model
from torch import nn

from owinca_kernels import fft_attention, use_backend, window_cross_attention
from owinca_kernels.fourier import fft2_abs
from owinca_kernels.nn import SpectralFilter, SpectralMagnitude
from owinca_models import load, save
from owinca_train.errors import UserError


class EveryForm(nn.Module):
    """Each op that has a form of its own for export."""

    def __init__(self):
        super().__init__()
        self.filter, self.magnitude = SpectralFilter(4, 3), SpectralMagnitude(4, 3)
        self.temperature = nn.Parameter(torch.tensor([0.7, 2.0]))

    def forward(self, x):
        attended = [fft_attention(x, self.temperature, inverse=name) for name in ("spatial", "flattened")]
        k = x.permute(0, 2, 3, 1)
        window = window_cross_attention(k.repeat(1, 2, 2, 1), k, -k, heads=2, window=4)
        return self.filter(x), self.magnitude(x), fft2_abs(x), *attended, window


def assert_equals_reference(found, model, x):
    with torch.no_grad(), use_backend("reference"):
        for one, expected in zip(found, model(x), strict=True):
            assert (torch.as_tensor(one) - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (1, 3), (7, 4), (6, 5), (13, 13), (26, 26)])
def test_export_forms_equal_the_reference(shape, monkeypatch):
    torch.manual_seed(0)
    model, x = EveryForm().eval(), torch.randn(2, 4, *shape)
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(torch.compiler, "is_exporting", lambda: True)
        for name in ("fft2", "rfft2", "rfft"):
            patch.delattr(torch.fft, name)
        found = model(x)
    assert_equals_reference(found, model, x)


@pytest.mark.onnx
def test_every_op_goes_through_torch_export_and_onnx_with_a_dynamic_batch():
    import onnxruntime

    from owinca_train.deploy import export

    torch.manual_seed(0)
    model, batch = EveryForm().eval(), ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (torch.randn(2, 4, 5, 6),), dynamic_shapes=batch)
    graph = torch.onnx.export(program, opset_version=export.OPSET, verbose=False).model_proto
    export.check_operators(graph)
    x = torch.randn(3, 4, 5, 6)
    assert_equals_reference(program.module()(x), model, x)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    assert_equals_reference(session.run(None, {"x": x.numpy()}), model, x)


@pytest.mark.onnx
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("owincanet", {"size": 96}),
        pytest.param(
            "owincanet", {"backbone": "pvt_v2_b0", "size": 160, "reduce": "sum"}, marks=pytest.mark.slow
        ),
        pytest.param("fsel", {"backbone": "pvt_v2_b0", "size": 96}, marks=pytest.mark.slow),
        ("fsel", {"inverse": "spatial"}),
    ],
)
def test_the_command_writes_a_file_that_runs_at_any_batch(name, options, tmp_path):
    import onnxruntime

    weights, path = tmp_path / "model.safetensors", tmp_path / "out/model.onnx"
    save(tiny_model(name, **options), weights)
    assert owinca("export", weights, "--out", path) == 0
    assert list(path.parent.iterdir()) == [path]
    assert b"site-packages" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    size = json.loads(session.get_modelmeta().custom_metadata_map["owinca"])["size"]
    assert session.get_inputs()[0].shape == ["batch", 3, size, size]
    images = torch.randn(5, 3, size, size)
    with torch.no_grad():
        expected = load(weights)(images).numpy()
    (found,) = session.run(["logits"], {"images": images.numpy()})
    assert np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max()


def one_node(kind, domain):
    import onnx

    tensors = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)]
        for name in ("images", "logits")
    ]
    node = onnx.helper.make_node(kind, ["images"], ["logits"], domain=domain)
    graph = onnx.helper.make_graph([node], "graph", *tensors)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)


@pytest.mark.onnx
@pytest.mark.parametrize(
    ("op_type", "domain", "message"),
    [("Relu", "", "differ"), ("DFT", "", "DFT"), ("Window", "owinca", "Window")],
)
def test_a_wrong_file_never_replaces_the_last_one(op_type, domain, message, weights, tmp_path, monkeypatch):
    from owinca_train.deploy import export

    monkeypatch.setattr(export, "_convert", lambda model: one_node(op_type, domain))
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(UserError, match=message):
        export.export_onnx(load(weights), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_missing_onnx_error_names_the_package_and_the_extra(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "owinca_train.deploy.export", raising=False)
    assert owinca("export", weights, "--out", tmp_path / "model.onnx") == 1
    message = capsys.readouterr().err
    assert "export needs onnx: pip install 'owinca-kernels[export]'" in message
    assert ("Python 3.14" in message) == (sys.version_info >= (3, 15))


def test_the_weights_cannot_be_the_output(weights, capsys):
    assert owinca("export", weights, "--out", weights) == 1
    assert ".onnx" in capsys.readouterr().err
