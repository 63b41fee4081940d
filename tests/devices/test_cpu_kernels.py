"""Every version of the compiled kernels against the plain-torch reference, on odd shapes."""

import random
import shutil
import sysconfig
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.cpu import memory
from vlm.devices.cpu.kernels import CompiledKernels
from vlm.devices.cpu.library import compiled_versions, openmp_fork
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Heads, Mlp, Norm, PoolShape, SelfAttention, StepInputs, Sublayer
from vlm.devices.quantised import quantise
from vlm.devices.reference import PackedAttention
from vlm.models.native.layers import layer_stack

REFERENCE = Kernels(torch.device("cpu"), torch.float32, grow_cache=True)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
WIDTH = 37


@pytest.fixture
def kernels(library, monkeypatch):
    monkeypatch.setattr(memory, "_SLAB_BYTES", 2**16)  # so that these small matrices cross slabs too
    return CompiledKernels(library)


def test_kernels_are_built_wherever_there_is_a_compiler():
    if not shutil.which(sysconfig.get_config_var("CXX").split()[0]):
        pytest.skip("no C++ compiler")
    assert "portable" in compiled_versions()
    assert openmp_fork()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (2, 63, 31), (5, 65, 33), (11, 130, 97), (13, 64, 16), (1170, 7, 35)]
)
@pytest.mark.parametrize(
    ("activation", "gated", "biased"),
    [(None, False, False), ("gelu_tanh", False, True), ("quick_gelu", False, True), ("silu", True, True)],
)
def test_linear(kernels, dtype, rows, inputs, outputs, activation, gated, biased):
    weight = (torch.randn(outputs * (1 + gated), inputs) * 2 / inputs**0.5).to(dtype)
    bias, x = torch.randn(len(weight)).to(dtype) if biased else None, torch.randn(rows, inputs)
    expected = REFERENCE.linear(weight, bias, gated)(x, activation)
    assert_close(kernels.linear(weight, bias, gated)(x, activation), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("inputs", "outputs", "gated"), [(1, 1, False), (63, 31, True), (130, 97, False), (256, 48, True)]
)
def test_quantised_linear(kernels, bits, inputs, outputs, gated):
    weight, x = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5, torch.randn(61, inputs)
    rounded, bias = quantise(weight, bits).weights(), torch.randn(len(weight))
    assert (rounded - weight).norm() <= weight.norm() * {8: 0.01, 4: 0.12}[bits]
    linear = kernels.linear(weight, bias, gated, bits)
    whole = linear(x, "silu")
    assert_close(whole, REFERENCE.linear(rounded, bias, gated)(x, "silu"), atol=2e-5, rtol=2e-5)
    for rows in range(1, 27):  # few rows read the codes directly, and many expand them first
        assert torch.equal(linear(x[:rows], "silu"), whole[:rows])


@pytest.mark.parametrize(
    ("inputs", "outputs", "gated"), [(1, 1, False), (63, 31, True), (130, 97, False), (257, 48, True)]
)
def test_compact_linear(kernels, inputs, outputs, gated):
    weight, x = torch.randn(outputs * (1 + gated), inputs).bfloat16() / inputs**0.5, torch.randn(61, inputs)
    weight[-1, 0], x[:, 0] = 1e-7, x[:, 0] * 1e7 * (torch.arange(61) % 2)  # an outlier that counts
    weight[:-1, 0], bias = 0, torch.randn(len(weight))
    linear = kernels.decoder_linear(weight, bias, gated)
    whole = linear(x, "silu")
    assert linear.is_compact
    assert_close(whole, REFERENCE.linear(weight, bias, gated)(x, "silu"), atol=2e-5, rtol=2e-5)
    for rows in range(1, 27):
        assert torch.equal(linear(x[:rows], "silu"), whole[:rows])


def test_compact_weights_lose_nothing(kernels):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    usual = every[(every.abs() >= 2.0**-126) & (every.abs() < 2.0**74)]
    strays = torch.cat((every[~((every.abs() > 1e-5) & (every.abs() < 2.0**74))][::37], every[:1]))
    mixed = torch.randn(len(strays), 515).bfloat16()
    mixed[torch.arange(len(strays)), torch.arange(len(strays)) % 515] = strays  # tiny, huge, infinite and NaN
    for weight in (usual.view(-1, 8), usual.view(-1, 1280), mixed):
        linear = kernels.decoder_linear(weight)
        assert linear.is_compact
        assert_close(linear.rows(torch.arange(len(weight))), weight.float(), atol=0, rtol=0, equal_nan=True)


def test_weights_of_all_sizes_stay_in_16_bits(kernels):
    weight = (torch.randn(40, 64) * 4.0 ** -torch.arange(64)).bfloat16()
    wide, usual = kernels.decoder_linear(weight), kernels.decoder_linear(weight[:, :2])
    assert (wide.is_compact, usual.is_compact) == (False, True)
    assert torch.equal(wide(torch.eye(64)).T, weight.float())
    assert torch.equal(usual(torch.eye(2)).T, weight[:, :2].float())


def test_linear_in_several_bands(kernels):
    weight, x = torch.randn(40, 1700).bfloat16() / 32, torch.randn(2, 55, 1700)
    assert_close(kernels.linear(weight)(x), REFERENCE.linear(weight)(x), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_widens_exactly(kernels, dtype):
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    assert_close(kernels.linear(weights)(torch.ones(1, 1))[0], weights[:, 0].float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "quick_gelu"])
def test_activations_at_their_extremes(kernels, activation):
    x = torch.cat([torch.linspace(-120, 120, 481), torch.tensor([-1e10, 1e10, torch.nan])])[:, None]
    ours, expected = (k.linear(torch.ones(1, 1))(x, activation) for k in (kernels, REFERENCE))
    assert_close(ours, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_read_back_as_an_embedding(kernels, dtype):
    weight, indices = torch.randn(71, 9).to(dtype), torch.randperm(71)
    assert torch.equal(kernels.linear(weight).rows(indices), weight[indices].float())


def test_a_row_does_not_depend_on_its_batch_or_the_threads(kernels):
    linear, x = kernels.linear(torch.randn(70, 131).bfloat16(), torch.randn(70)), torch.randn(29, 131)
    whole, threads = linear(x, "silu"), torch.get_num_threads()
    try:
        for rows in range(1, 15):
            torch.set_num_threads(1 + rows % 3)
            assert torch.equal(linear(x[3 : 3 + rows], "silu"), whole[3 : 3 + rows])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("lengths", "heads", "size"), [([1], 1, 2), ([17, 17], 3, 20), ([50], 2, 72), ([33, 4, 64], 1, 80), ([1030], 1, 8)]
)
def test_vision_attention(kernels, lengths, heads, size):
    q, k, v = (2 * torch.randn(heads, sum(lengths), 3 * size)).transpose(0, 1).chunk(3, dim=-1)  # not contiguous
    expected = REFERENCE.attend_images(q, k, v, runs(lengths), 0.11)
    assert_close(kernels.attend_images(q, k, v, runs(lengths), 0.11), expected, atol=5e-5, rtol=5e-5)
    angles = torch.randn(sum(lengths), size // 2).repeat(1, 2)
    expected = REFERENCE.attend_images(q, k, v, runs(lengths), 0.11, (angles.cos(), angles.sin()))
    assert_close(
        kernels.attend_images(q, k, v, runs(lengths), 0.11, (angles.cos(), angles.sin())),
        expected,
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("has_bias", [False, True], ids=["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 1), (5, 65, 33), (70, 1700, 40)])
def test_a_product_with_its_norm_and_residual(kernels, has_bias, rows, inputs, outputs):
    weight, bias = torch.randn(outputs, inputs).bfloat16() / inputs**0.5, torch.randn(outputs)
    norm = Norm(1 + torch.randn(inputs) / 4, 1e-5, torch.randn(inputs) if has_bias else None)
    x, residual = 30 + 3 * torch.randn(rows, inputs), torch.randn(rows, outputs)  # a mean far from 0 tests the variance
    for given in ({"norm": norm, "activation": "gelu_tanh"}, {"residual": residual}):
        expected = REFERENCE.project(REFERENCE.linear(weight, bias), x, **given)
        assert_close(kernels.project(kernels.linear(weight, bias), x, **given), expected, atol=2e-4, rtol=1e-4)


def make_stack(kernels, heads, block_size, window, blocks):
    generator = torch.Generator().manual_seed(1)

    def linear(outputs, inputs, gated=False):
        weight = (torch.randn(outputs, inputs, generator=generator) * 1.5 / inputs**0.5).bfloat16()
        return kernels.decoder_linear(weight, torch.randn(outputs, generator=generator) / 4, gated)

    def norm(size):
        return Norm(1 + torch.randn(size, generator=generator) / 4, 1e-5)

    layers = []
    for index in range(2):
        qkv, out = linear((heads.query + 2 * heads.kv) * heads.size, WIDTH), linear(WIDTH, heads.query * heads.size)
        more = {"q_norm": norm(heads.size), "k_norm": norm(heads.size), "window": window} if index else {}
        attention = SelfAttention(norm(WIDTH), qkv, out, heads, heads.size**-0.5, **more)
        mlp = Mlp(norm(WIDTH), linear(2 * 53, WIDTH, gated=True), linear(WIDTH, 53))
        layers.append([Sublayer((attention,)), Sublayer((mlp,))])
    stack = layer_stack(kernels, layers, PoolShape(blocks, block_size, 8, blocks * block_size))
    return lambda inputs, chunks: stack.prepare(ForwardBatch.of(chunks))(inputs)


def runs(lengths):
    return PackedAttention(lengths, REFERENCE.device)


def run_in_chunks(kernels, heads, block_size, window, lengths, seed):
    """Each sequence's outputs, computed in random chunks and batches, in shuffled blocks that held NaN before."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(2)
    ends = torch.tensor([0] + [-(-length // block_size) for length in lengths]).cumsum(0).tolist()
    stack, blocks = (
        make_stack(kernels, heads, block_size, window, ends[-1]),
        choose.sample(range(1, ends[-1] + 1), ends[-1]),
    )
    slots = len(blocks) * block_size
    stack(
        StepInputs(torch.full((slots, WIDTH), torch.nan), *torch.ones(2, slots, heads.size)), [Chunk(0, slots, blocks)]
    )
    tables = [blocks[start:end] for start, end in pairwise(ends)]
    inputs = [torch.randn(length, WIDTH, generator=generator) for length in lengths]
    done, outputs = [0] * len(lengths), [[] for _ in lengths]
    while unfinished := [i for i, length in enumerate(lengths) if done[i] < length]:
        batch = choose.sample(unfinished, choose.randint(1, len(unfinished)))
        steps = [1, 1, 2, 7, 19, max(lengths) // 3]
        spans = [Chunk(done[i], min(lengths[i], done[i] + choose.choice(steps)), tables[i]) for i in batch]
        positions = torch.cat([torch.arange(span.start, span.end) for span in spans])
        angles = (positions[:, None] * 0.8 ** torch.arange(heads.size // 2)).repeat(1, 2).double()
        hidden = torch.cat([inputs[i][span.start : span.end] for i, span in zip(batch, spans, strict=True)])
        hidden = stack(StepInputs(hidden, angles.cos().float(), angles.sin().float()), spans).clone()
        for i, span, rows in zip(batch, spans, hidden.split([span.end - span.start for span in spans]), strict=True):
            done[i] = span.end
            outputs[i].append(rows)
    return [torch.cat(rows) for rows in outputs]


@pytest.mark.parametrize(
    ("heads", "block_size", "window", "lengths"),
    [
        (Heads(1, 1, 2), 1, None, [1, 9]),
        (Heads(9, 3, 64), 16, None, [47, 16, 1, 33]),
        (Heads(14, 2, 24), 5, 11, [40, 23]),
        (Heads(4, 4, 80), 24, 17, [75, 2]),
        (Heads(13, 1, 6), 128, None, [140, 30]),
        (Heads(2, 1, 16), 16, None, [1100]),
    ],
)
def test_decoder_matches_the_reference_and_ignores_chunking(kernels, heads, block_size, window, lengths):
    expected = run_in_chunks(REFERENCE, heads, block_size, window, lengths, seed=0)
    ours, rechunked = (run_in_chunks(kernels, heads, block_size, window, lengths, seed) for seed in (1, 2))
    assert_close(ours, expected, atol=2e-4, rtol=2e-4)
    assert_close(ours, rechunked, atol=0, rtol=0)


def test_arguments_that_would_overrun_memory_are_refused(kernels):
    stack, angles = make_stack(kernels, Heads(1, 1, 2), 4, None, blocks=2), torch.ones(2, 5, 2)
    for span in (Chunk(0, 5, [1]), Chunk(0, 5, [1, 3]), Chunk(0, 6, [1, 2]), Chunk(0, 5, [1, 2], states=(0, 1))):
        with pytest.raises(ValueError, match="do not match"):
            stack(StepInputs(torch.ones(5, WIDTH), *angles), [span])
    with pytest.raises(ValueError, match="rows of 3"):
        kernels.linear(torch.ones(2, 3))(torch.ones(1, 2))
