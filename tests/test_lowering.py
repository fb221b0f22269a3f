"""What lowering finds out about a model, and what it refuses."""

import textwrap

import pytest
import torch
import torch.nn.functional as F

from kernelmut.errors import BaselineError
from kernelmut.spec.probes.pool import probe_pool
from kernelmut.spec.targets.lowered_model import Lowering, ModelTarget
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.target import bundled_substrate
from kernelmut.worker.lowering.instance import ModelInstance
from kernelmut.worker.lowering.survey import survey
from kernelmut.worker.lowering.tape import Playback
from kernelmut.worker.models.problem_file import ProblemFile
from kernelmut.worker.models.randomness import RepeatingDraws

CPU = torch.device("cpu")


@pytest.fixture
def lowered(tmp_path):
    def lower(forward, inputs="torch.rand(64, 24)", layers="pass"):
        path = tmp_path / "model.py"
        path.write_text(
            "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
            "class Model(nn.Module):\n"
            f"    def __init__(self):\n        super().__init__()\n        {layers}\n"
            f"    def forward(self, x, y=None):\n{textwrap.indent(forward, 8 * ' ')}\n"
            f"def get_inputs():\n    return [{inputs}]\n"
            "def get_init_inputs():\n    return []\n"
        )
        return ModelTarget.of(ModelFile.at(path), *survey(ProblemFile(path)))

    return lower


def posed(target, name="ragged/normal", same_draws=True):
    probe = next(each.probe for each in probe_pool(target) if each.name.startswith(name))
    return ModelInstance(target.path, target.substrate, CPU).bind(probe, same_draws=same_draws)


def in_pytorch(substrate):
    """A substrate's reference in place of its launcher, which makes a tape quick to play."""
    target = bundled_substrate(substrate)
    module = __import__(f"kernelmut.substrates.{target.path.stem}", fromlist=[""])
    return getattr(module, target.substrate.reference)


def test_only_the_axes_that_weights_leave_free_vary(lowered):
    layers = "self.conv = nn.Conv2d(32, 4, 3)"
    model = lowered("return self.conv(x).relu()", "torch.rand(32, 32, 96, 96)", layers).lowering
    assert [draw.shape for draw in model.draws] == [["x1_axis0", 32, "x1_axis2", "x1_axis3"]]
    assert all(size % 2 for size in model.ragged.values())
    assert len(set(model.ragged.values())) == 3
    assert (model.miniature["x1_axis2"], model.miniature["x1_axis3"]) == (48, 48)


def test_axes_that_must_agree_are_one_dimension(lowered):
    model = lowered("return x @ y", "torch.rand(40, 50), torch.randn(50, 60)")
    assert [draw.shape for draw in model.lowering.draws] == [
        ["x1_axis0", "x1_axis1"],
        ["x1_axis1", "x2_axis1"],
    ]
    assert model.problem.official["current"].exceptions == {"x2": "normal"}


def test_an_axis_that_changes_the_calls_is_fixed(lowered):
    model = lowered("return torch.stack([row.relu() for row in x])", "torch.rand(12, 30)")
    assert list(model.substrate.dims) == ["x1_axis1"]


def test_an_axis_that_a_view_would_fold_into_the_batch_is_fixed(lowered):
    model = lowered("return x.view(-1, 5).relu()", "torch.rand(64, 5)")
    assert list(model.substrate.dims) == ["x1_axis0"]


def test_an_axis_that_integers_index_is_fixed(lowered):
    model = lowered("return F.nll_loss(x.relu(), y)", "torch.rand(64, 50), torch.randint(50, (64,))")
    assert list(model.substrate.dims) == ["x1_axis0"]


def test_depth_counts_the_shortest_way_and_only_what_every_way_meets(lowered):
    forward = """\
first = x.relu()
second = first.sin().relu_()
third = (torch.atan2(second.softmax(1), first)).relu()
return third.view(-1, 4).amax(1)"""
    calls = [call for call in lowered(forward).lowering.calls if call.substrate == "relu"]
    assert [(call.distance, call.followed_by) for call in calls] == [
        (3, ["pooling", "saturation"]),
        (4, ["normalisation", "pooling", "saturation"]),
        (1, ["pooling"]),
    ]


def test_lending_a_shape_is_no_way_to_the_output(lowered):
    forward = "y = x.t().relu()\nreturn y.softmax(0).sin() + torch.zeros_like(y)"
    first = lowered(forward).lowering.calls[0]
    assert (first.distance, first.followed_by) == (3, ["normalisation"])


def test_a_model_that_writes_to_its_weights_does_not_drift(lowered):
    layers = "self.gain = nn.Parameter(torch.ones(24))"
    _, reference = posed(lowered("return x.relu() * self.gain.mul_(0.5)", layers=layers))
    torch.testing.assert_close(reference.in_working_dtype(), reference.in_working_dtype())


def test_each_model_imports_its_own_neighbours(tmp_path):
    for size in (3, 4):
        (folder := tmp_path / str(size)).mkdir()
        (folder / "neighbour.py").write_text(f"def get_inputs():\n    return [{size}]\n")
        (folder / "model.py").write_text("from neighbour import get_inputs\nModel = get_init_inputs = list\n")
        assert ProblemFile(folder / "model.py").arguments(0, CPU) == [size]


def test_a_call_knows_of_the_copies_that_its_launcher_makes(lowered):
    tape, reference = posed(lowered("return self.norm(x)", layers="self.norm = nn.BatchNorm1d(24)"))
    step = tape.steps[tape.calls["batch_norm.1"]]
    assert step.allocations.count(reference.inputs[0].nbytes) == 2


def test_operators_with_no_kernel_are_counted_and_copies_are_not(lowered):
    model = lowered("return torch.cat([x.relu().lgamma(), x.t().contiguous().t().lgamma()])").lowering
    assert model.left == {"lgamma": 2}
    assert Lowering.from_text(model.to_text()).to_text() == model.to_text()


def test_probes_go_through_the_model_s_own_generator(lowered):
    inputs = "torch.rand(30, 30).triu(), torch.randint(5, 9, (30,))"
    triangle, indices = posed(lowered("return x.relu() * y", inputs)).reference.inputs
    assert triangle.min() < 0
    assert torch.equal(triangle, triangle.triu())
    assert set(indices.tolist()) <= {5, 6, 7, 8}


def test_varied_weights_change_only_those_that_start_flat(lowered):
    model = lowered(
        "return self.norm(self.fc(x))", layers="self.fc, self.norm = nn.Linear(24, 8), nn.LayerNorm(8)"
    )
    initial, varied = (
        posed(model, name).reference.inputs[1:] for name in ("ragged/uniform", "ragged/normal")
    )
    assert [torch.equal(*pair) for pair in zip(initial, varied, strict=True)] == [True, True, False, False]


def test_a_model_that_keeps_state_and_writes_to_its_input_gives_one_answer(lowered):
    forward = "self.seen = self.seen + 1\nself.total += 1\nreturn x.mul_(2).relu() + self.seen + self.total"
    layers = "self.seen = torch.zeros(()); self.register_buffer('total', torch.zeros(()))"
    tape, reference = posed(lowered(forward, layers=layers))
    expected = (2 * reference.inputs[0]).relu() + 2
    for _ in range(2):
        torch.testing.assert_close(reference.in_working_dtype(), [expected])
        torch.testing.assert_close(Playback.of(tape, in_pytorch, CPU, reference.inputs).finish(), [expected])


def test_a_suffix_that_writes_in_place_leaves_the_prefix_as_it_was(lowered):
    tape, reference = posed(lowered("kept = x.sin()\nreturn kept.add_(x.relu()).cos()"))
    prefix = Playback.of(tape, in_pytorch, CPU, reference.inputs)
    prefix.advance(tape.calls["relu.1"])
    for _ in range(2):
        outputs = prefix.finish_from(prefix.arguments[0].relu())
        torch.testing.assert_close(outputs, reference.in_working_dtype())


def test_dropout_repeats_for_the_oracle_and_not_for_a_harness(lowered):
    model = lowered("return F.dropout(x, 0.5).relu() + torch.randn_like(x)")
    tape, reference = posed(model)
    [played] = Playback.of(tape, in_pytorch, CPU, reference.inputs).finish()
    torch.testing.assert_close(played, reference.exact()[0].float())
    assert not torch.allclose(played, posed(model, same_draws=False).reference.in_working_dtype()[0])


ATTEND = "return F.scaled_dot_product_attention(x, x, x, {}).relu()"
LAYER = "self.layer = nn.{}"


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        ("return self.layer(x)", LAYER.format("TransformerEncoderLayer(8, 2, 16, batch_first=True)")),
        ("return self.layer(x, x, x)[0]", LAYER.format("MultiheadAttention(8, 2, dropout=0.3)")),
        (ATTEND.format("dropout_p=0.3, is_causal=True"), "pass"),
        (ATTEND.format("x @ x.mT > 0, 0.3"), "pass"),
        ("return self.layer(x).relu()", LAYER.format("Dropout1d()")),
        ("return self.layer(x[..., None] * 2).relu()", LAYER.format("Dropout2d(inplace=True)")),
        ("return self.layer(x[..., None, None]).relu()", LAYER.format("Dropout3d()")),
    ],
)
def test_dropout_of_attention_and_of_channels_repeats_in_every_dtype(lowered, forward, layers):
    functions = F.dropout, F.scaled_dot_product_attention
    model = lowered(forward, "torch.rand(4, 6, 8)", layers)
    tape, reference = posed(model)
    [played] = Playback.of(tape, in_pytorch, CPU, reference.inputs).finish()
    torch.testing.assert_close(played, reference.exact()[0].float())
    torch.testing.assert_close(played, reference.in_working_dtype()[0])
    assert not torch.allclose(played, posed(model, same_draws=False).reference.in_working_dtype()[0])
    assert (F.dropout, F.scaled_dot_product_attention) == functions


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.7},
        {"attn_mask": torch.ones(5, 5, dtype=torch.bool).tril(-1)},
        {"attn_mask": torch.arange(5.0).expand(5, 5)},
        {"enable_gqa": True},
    ],
)
def test_attention_that_drops_nothing_is_pytorch_s_scaled_up(options):
    query = torch.randn(2, 4, 5, 8)
    key, value = torch.randn(2, 2, 2 if "enable_gqa" in options else 4, 5, 8)
    with RepeatingDraws(lambda _, shape, *__: torch.zeros(shape)):
        ours = F.scaled_dot_product_attention(query, key, value, dropout_p=0.5, **options)
    torch.testing.assert_close(ours, 2 * F.scaled_dot_product_attention(query, key, value, **options))


@pytest.mark.parametrize(
    ("dropout", "rank"),
    [(F.dropout1d, 2), (F.dropout1d, 3), (F.dropout2d, 4), (F.dropout3d, 4), (F.dropout3d, 5)],
)
def test_channels_are_dropped_along_the_axes_that_pytorch_drops(dropout, rank):
    def varying(y):
        return [axis for axis in range(rank) if y.diff(dim=axis).any()]

    x = torch.ones([32, 32, 2, 2, 2][:rank])
    with RepeatingDraws():
        ours = dropout(x, 0.5)
    assert varying(ours) == varying(dropout(x, 0.5))
    assert set(ours.unique().tolist()) == {0, 2}


def test_a_draw_at_the_threshold_is_dropped_in_fp64_too():
    for dtype in (torch.float32, torch.float64):
        with RepeatingDraws(lambda _, shape, *__, dtype=dtype: torch.full(shape, 0.9).to(dtype)):
            assert not F.dropout(torch.ones(1, dtype=dtype), 0.1).any()


def test_attention_without_dropout_draws_nothing(lowered):
    layers = LAYER.format("TransformerEncoderLayer(8, 2, 16, dropout=0.0)")
    assert not posed(lowered("return self.layer(x)", "torch.rand(4, 6, 8)", layers)).tape.is_random


def test_a_model_that_makes_fp32_tensors_is_still_evaluated_in_fp64(lowered):
    _, reference = posed(lowered("return x.float().relu() @ torch.ones(x.shape[1], 2, device=x.device)"))
    expected = reference.inputs[0].double().relu().sum(1)
    torch.testing.assert_close(reference.exact()[0][:, 0], expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return x.relu() if x.sum() > 0 else x", "depend on its values"),
        ("return x[x > 0].relu()", "depend on its values"),
        ("return torch.bernoulli(x).relu()", "random numbers .* derive them from torch.rand"),
        ("return x.lgamma()", r"none of its operators has a kernel in fp32 \(lgamma\)"),
        ("return x.half().relu()", "none of its operators"),
        ("return 3", "returns no tensor"),
    ],
)
def test_what_cannot_be_lowered_says_why(lowered, forward, reason):
    with pytest.raises(BaselineError, match=reason):
        lowered(forward)
