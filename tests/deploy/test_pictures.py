import pytest
import torch
from tiny import owinca, photo, read, tiny_model, write

from owinca_kernels import window_cross_attention
from owinca_train.deploy.pictures import figures, trace, window_at, window_weights


def test_the_command_draws_features_and_attention(weights, tmp_path, capsys):
    command = ("visualize", weights, write(tmp_path / "a.jpg", photo()), "--out", tmp_path / "out")
    assert owinca(*command, "--at", 69, 49) == 0
    assert all(read(tmp_path / f"out/a_{name}.png").std() > 20 for name in ("features", "attention"))
    assert owinca(*command, "--at", 70, 0) == 1
    assert "outside" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options", "panels"),
    [
        ("fsel", {}, {"stages": 6}),
        ("owincanet", {"guidance": ()}, {"stages": 2}),
        (
            "owincanet",
            {"guidance": ((4, 3), (3, 2), (2, 1)), "partition": "shifted"},
            {"features": 9, "attention": 4},
        ),
    ],
)
def test_every_kind_of_model_has_pictures(name, options, panels):
    drawn = figures(tiny_model(name, **options), photo())
    assert {key: len(figure.axes) for key, figure in drawn.items()} == panels


@torch.no_grad()
def test_the_drawn_weights_are_those_that_the_op_applies():
    model = tiny_model("owincanet", size=160, heads=1, partition="tile", windows=(4, 4, 2))
    one = trace(model, torch.randn(1, 3, 160, 160))[1][0]
    spans = window_at(one, (0.3, 0.9))
    assert spans == [(0, 4), (4, 5)]
    q, k, v = one.module.project(*(x.permute(1, 2, 0)[None] for x in (one.low, one.high)))
    expected = window_cross_attention(q, k, v, heads=1, window=4, partition="tile")[0, :32, 32:]
    torch.testing.assert_close(
        torch.einsum("ijyx,ijc->yxc", window_weights(one, spans), v[0, :4, 4:]), expected
    )
