"""Compiled networks against their twin, ONNX Runtime, on other inputs than those of the check."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from onnx_support import Builder, every_product, random_network
from pycasp import Network, backends
from pycasp.backends.base import Target
from support import DEVICES, built_for


@pytest.fixture(params=["openmp", *DEVICES])
def compiler(request, monkeypatch):
    """Runs a test with each back end that compiles networks as the configured one."""
    monkeypatch.setenv("PYCASP_BACKEND", request.param)


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_agrees(path, *inputs, precision="float32"):
    """Gives the network. With integers, random networks are off by up to 3% of the norm."""
    network = Network(path, precision=precision)
    found, wanted = as_tuple(network(*inputs)), as_tuple(Network(path, backend="numpy")(*inputs))
    assert network.engine == "compiled", network.explain()
    for k, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert ours.shape == theirs.shape, f"output {k}"
        if precision == "float32":
            assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, err_msg=f"output {k}")
        else:
            assert np.linalg.norm(ours - theirs) < 0.04 * np.linalg.norm(theirs), f"output {k}"
    return network


def assert_a_row_keeps_its_bits(network, x):
    """In any batch, at any place in it, beside any other rows, and with any number of threads."""
    pycasp.configure({"threads": 1})
    whole = as_tuple(network(x))
    pycasp.configure({"threads": 3})
    with pytest.MonkeyPatch.context() as patch:  # So that threads share even these small stages.
        patch.setattr("pycasp.specializers.network.engines._WORK_FOR_A_THREAD", 1)
        patch.setattr("pycasp.specializers.network.model._JOB_WORK", 1)
        alone, among_loud = as_tuple(network(x[-1:])), as_tuple(network([1e3 * x[0], x[-1]]))
        by_row = as_tuple(next(network.map_rows(x[::-1])))
    for ours, *others in zip(whole, alone, among_loud, by_row, strict=True):
        for other in (others[0][0], others[1][1], others[2]):
            assert_array_equal(other, ours[-1])


# Together these seeds take every branch of the compiler, and make every form of kernel, that the
# seeds from 0 to 15 do.
SLOW = [pytest.mark.slow, pytest.mark.large]
SEEDS = [2, *(pytest.param(n, marks=SLOW) for n in (4, 6, 10, 11, 13, 15))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_agrees_and_its_rows_are_independent(compiler, tmp_path, seed):
    x = noise(7, *random_network(path := tmp_path / "random.onnx", seed))
    for precision in ("float32", "int8"):
        assert_a_row_keeps_its_bits(assert_agrees(path, x, precision=precision), x)


def test_each_layer_gets_the_narrowest_type_that_suits_it_and_the_machine(tmp_path):
    network = assert_agrees(every_product(tmp_path / "a.onnx"), noise(8, 1, 700), precision="int8")
    wide, narrow = {
        None: ("float32", "float32"),
        "dotprod": ("float32", "int8"),
    }.get(backends.select("Network").target.integer_products, ("int16", "uint8"))
    explained = network.explain()
    assert (
        f"folded {wide} product" in explained or backends.select("Network").target.vector_bits < 512
    )
    assert f"{narrow} product" in explained
    assert f"{wide} inputs and {narrow} states" in explained
    assert f"{narrow} inputs and {narrow} states" in explained
    assert_a_row_keeps_its_bits(network, noise(8, 1, 700))


@pytest.mark.widths
@pytest.mark.parametrize(
    "target",
    [
        *(Target(128, 16), Target(128, 32, "dotprod"), Target(256, 16, "pairs")),
        *(Target(256, 16, "vnni"), Target(512, 32, "pairs"), Target(512, 32, "vnni")),
    ],
    ids=str,
)
def test_the_products_serve_every_processor(tmp_path, use, target):
    """Instructions that this machine lacks are done in plain C."""
    path, x = every_product(tmp_path / "a.onnx"), noise(8, 1, 700)
    wanted = Network(path, backend="numpy")(x)
    use(built_for(target))
    for precision, tolerance in [("float32", 1e-5), ("int8", 0.03)]:
        found = (network := Network(path, precision=precision))(x)
        assert network.engine == "compiled"
        assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)
        assert_a_row_keeps_its_bits(network, x)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_of_integers_do_not_overflow(tmp_path, sign):
    """Every weight and every activation is at its peak."""
    b = Builder(x=["N", 3, 3000])
    weights = sign * np.column_stack([np.ones((3000, 40)), np.linspace(1, 0.9, 3000)])
    outputs = [b.MatMul(x, w) for x in ("x", b.Relu("x")) for w in (weights, weights[:, :40])]
    network = Network(b.save(tmp_path / "a.onnx", *outputs), precision="int8")
    for found in network(np.ones((1, 3, 3000))):
        assert_allclose(found[0, :, :40], sign * 3000, rtol=0.01)  # The weights are rounded.
    assert network.engine == "compiled"
    assert not np.any(network(np.zeros((1, 3, 3000)))[0])


def test_elementwise_operators(compiler, tmp_path):
    b = Builder(opset=20, x=["N", 5, 19])
    positive, column = b.Add(b.Abs("x"), 0.1), b.random(5, 1)
    names = "Neg Exp Tanh Sin Cos Floor Ceil Relu LeakyRelu Elu Sigmoid HardSigmoid HardSwish"
    outputs = [getattr(b, name)("x") for name in f"{names} Softplus Erf Gelu Dropout".split()]
    outputs += [getattr(b, name)(positive) for name in ("Sqrt", "Log", "Reciprocal")]
    outputs += [getattr(b, name)("x", column) for name in ("Sub", "Div", "Max", "Min", "PRelu")]
    outputs += [b.Pow(positive, power) for power in (2.0, 0.5, -1.3)]
    outputs += [b.Clip("x", -0.5, 0.7), b.Clip("x", None, 0.2), b.Sum("x", column, positive)]
    outputs += [b.Gelu("x", approximate="tanh"), b.LeakyRelu("x", alpha=2.0)]
    chosen = b.Or(b.And(b.Less("x", column), b.Not(b.Greater("x", -1.0))), b.Equal("x", 0.0))
    outputs += [b.Where(chosen, "x", 3.0), b.Cast(b.GreaterOrEqual("x", 0.0), to=1)]
    assert_agrees(b.save(tmp_path / "a.onnx", *outputs), 3 * noise(2, 5, 19))


def test_reductions_and_normalisations(compiler, tmp_path):
    b, outputs = Builder(opset=18, x=["N", 3, 21, 300]), []
    for name, axes in zip(
        ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare"],
        [[3], [2, 3], [1], [-2], [1, 3], [1, 2, 3], [2]],
        strict=True,
    ):
        outputs += [getattr(b, f"Reduce{name}")("x", axes, keepdims=len(name) % 2)]
    outputs += [b.Softmax("x", axis=2), b.LogSoftmax("x"), b.GlobalMaxPool("x")]
    outputs += [b.InstanceNormalization("x", b.random(3), b.random(3)), b.batch_norm("x", 3)]
    outputs += [b.LayerNormalization("x", b.random(300), b.random(300))]
    assert_agrees(b.save(tmp_path / "a.onnx", *outputs), noise(2, 3, 21, 300))


def test_an_old_opset_has_axes_as_attributes_and_a_softmax_over_several(tmp_path):
    b = Builder(opset=11, x=["N", 3, 4, 16])
    outputs = [b.ReduceSum("x", axes=[3]), b.ReduceL2("x", axes=[1, -2])]
    outputs += [b.Softmax("x", axis=2), b.LogSoftmax("x")]
    assert_agrees(b.save(tmp_path / "a.onnx", *outputs), noise(2, 3, 4, 16))


@pytest.mark.large
def test_a_long_sum_keeps_its_digits(compiler, tmp_path):
    b = Builder(x=["N", 3_000_000])
    network = Network(b.save(tmp_path / "a.onnx", b.ReduceMean("x", axes=[1])))
    assert_allclose(network(np.full((1, 3_000_000), 0.1)), 0.1, rtol=5e-6)


def test_moving_elements(compiler, tmp_path):
    b = Builder(opset=19, x=["N", 4, 6, 10])
    n, y = b.Slice(b.Shape("x"), [0], [1]), b.Relu(b.Conv("x", b.random(18, 4, 1, 1)))
    outputs = [b.Pad(y, [0, 0, 2, 0, 0, 0, 1, 3], mode=mode) for mode in ("reflect", "edge")]
    outputs += [b.Pad("x", [1, -2, -1, 2], 7.0, [2, 3]), b.Tile("x", [1, 2, 1, 3])]
    outputs += [b.Slice(y, [-1, 1], [-99, 5], [3, 2], [-3, 2]), b.Gather(y, [1, 3], axis=2)]
    outputs += [b.Gather("x", -1, axis=1), b.Flatten(b.Transpose(y, perm=[0, 3, 1, 2]))]
    outputs += [
        b.Reshape(y, b.Concat(n, [9, -1, 5], axis=0)),
        *b.Split(y, [5, 13], axis=1, n_outputs=2),
    ]
    outputs += [b.Expand(b.Unsqueeze(b.Squeeze(b.Unsqueeze(y, [2]), [2]), [1]), [1, 2, 1, 1, 1])]
    zeros = b.ConstantOfShape(b.Concat(n, [18, 6, 1], axis=0))
    outputs += [b.Concat(y, zeros, y, b.Concat(b.Neg(y), y, axis=3), axis=3), b.Identity("x")]
    merged = b.Reshape(
        y, b.Concat(b.Mul(n, [18]), [60], axis=0)
    )  # As a linear layer may be exported.
    outputs += [b.Reshape(b.Gemm(merged, b.random(60, 7)), b.Concat(n, [18, 7], axis=0))]
    network = assert_agrees(b.save(tmp_path / "a.onnx", *outputs), noise(3, 4, 6, 10))
    assert network._programs.latest.program.row_wise  # So one build serves batches of every length.
    assert_a_row_keeps_its_bits(network, noise(3, 4, 6, 10))


def test_the_geometry_of_convolutions_and_pooling(compiler, tmp_path):
    b, window = Builder(opset=19, x=["N", 6, 11, 14]), {"kernel_shape": [3, 4], "strides": [2, 3]}
    outputs = [b.Conv("x", b.random(10, 3, 2, 3), group=2, strides=[2, 1], dilations=[1, 3])]
    outputs += [b.Conv("x", b.random(1, 6, 1, 1)), b.Conv("x", b.random(5, 6, 11, 14))]
    outputs += [
        b.Conv("x", b.random(5, 6, 3, 4), auto_pad=p, **window)
        for p in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ]
    for ceil_mode in (0, 1):
        padded = {"pads": [1, 2, 1, 0], "ceil_mode": ceil_mode, **window}
        outputs += [b.MaxPool("x", **padded), b.AveragePool("x", **padded)]
        outputs += [b.AveragePool("x", count_include_pad=1, **padded)]
    outputs += [b.MaxPool("x", kernel_shape=[2, 2], dilations=[2, 3])]
    outputs += [b.MatMul(b.random(9, 11), "x")]
    assert_agrees(b.save(tmp_path / "a.onnx", *outputs), noise(2, 6, 11, 14))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_an_lstm_takes_and_gives_its_states(compiler, tmp_path, precision):
    """They may lie beyond the ±1 that 8 bits would cover. The batch is not the first axis."""
    b = Builder(x=[30, "N", 50], h=[2, "N", 21], c=[2, "N", 21])
    weights = (b.random(168, n).reshape(2, -1, n) for n in (50, 21))
    facts = {"hidden_size": 21, "direction": "bidirectional", "n_outputs": 3}
    path = b.save(tmp_path / "a.onnx", *b.LSTM("x", *weights, None, None, "h", "c", **facts))
    assert_agrees(
        path, noise(30, 9, 50), 3 * noise(2, 9, 21), noise(2, 9, 21)[::-1], precision=precision
    )


@pytest.mark.parametrize(
    "mix",
    [
        lambda b: b.Sub("x", b.ReduceMean("x", axes=[0])),
        lambda b: b.Div("x", b.Cast(b.Gather(b.Shape("x"), 0), to=1)),
        lambda b: b.Slice("x", [-1], [-99], [0], [-1]),
        lambda b: b.Reshape(b.Transpose("x"), [-1, 201]),
        lambda b: b.Where(b.Equal(b.Gather(b.Shape("x"), 0), 3), "x", 0.0),
    ],
    ids=["mean", "count", "reversed", "interleaved", "if three"],
)
def test_a_network_that_mixes_its_rows_is_given_them_all(tmp_path, mix):
    b = Builder(x=["N", 201])  # So wide that its lengths are arguments, and builds are shared.
    path = b.save(tmp_path / "a.onnx", mix(b))
    for n_rows in (3, 4):
        assert_agrees(path, noise(n_rows, 201))


def test_a_dense_block_needs_no_copies_and_few_kernels(tmp_path):
    def stages_and_kernels(n_layers):
        b, x = Builder(x=["N", 160, 50]), "x"
        x = b.Conv(x, b.random(160, 160, 1))
        for n in range(160, 160 + 16 * n_layers, 16):
            x = b.Concat(x, b.Relu(b.Conv(b.batch_norm(x, n), b.random(16, n, 1))), axis=1)
        path = b.save(tmp_path / "a.onnx", b.ReduceMax(x, axes=[2]))
        words = assert_agrees(path, noise(1, 160, 50)).explain().split()
        return np.array([int(words[0]), int(words[3])])

    # A layer is a stage for its norm, and one for its product with all that follows.
    assert (stages_and_kernels(9) - stages_and_kernels(4)).tolist() == [10, 0]
