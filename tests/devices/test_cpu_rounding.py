"""The compiled kernels in 8-bit, 4-bit and bfloat16 arithmetic, and their 16-bit KV cache."""

import pytest
import torch
from torch.testing import assert_close

from tests.devices.test_cpu_kernels import REFERENCE, run_in_chunks, runs
from vlm.devices.cpu import bfloat16
from vlm.devices.cpu.bfloat16 import Bfloat16Kernels, BridgedKernels
from vlm.devices.cpu.integers import IntegerKernels, IntegerLinear
from vlm.devices.cpu.kernels import CompiledKernels
from vlm.devices.cpu.library import Library, compiled_versions
from vlm.devices.cpu.weight_cache import WeightCache
from vlm.devices.layers import Heads, Norm
from vlm.devices.quantised import Quantised, quantise

# The error that each arithmetic may have in one product, as a share of the result's norm.
ERRORS = {"w8a8": 0.02, "int4": 0.12, "bfloat16": 0.004, "bridged": 0.006}


def error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def make(library, mode):
    if mode == "bfloat16" and not library.instructions()[1]:
        pytest.skip("these kernels have no bfloat16 instructions here")
    kernels = {"bfloat16": Bfloat16Kernels, "bridged": BridgedKernels}.get(mode, IntegerKernels)(library)
    kernels.bits = {"w8a8": 8, "int4": 4}.get(mode)
    return kernels


@pytest.mark.parametrize("mode", ERRORS)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 64), (5, 65, 97), (29, 131, 70), (1170, 96, 65)])
@pytest.mark.parametrize("gated", [False, True])
def test_products(library, mode, rows, inputs, outputs, gated, monkeypatch):
    monkeypatch.setattr(bfloat16, "_WEIGHTS_AT_ONCE", 96 * 64)
    kernels, weight = make(library, mode), (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).bfloat16()
    bias, x, residual = torch.randn(len(weight)).bfloat16(), torch.randn(rows, inputs), torch.randn(rows, outputs)
    given = (x, Norm(1 + torch.randn(inputs) / 8, 1e-5, torch.randn(inputs) / 8), "silu" if gated else None)
    expected = REFERENCE.project(REFERENCE.linear(weight, bias, gated), *given)
    for linear in (kernels.linear(weight, bias, gated), kernels.decoder_linear(weight, bias, gated, kernels.bits)):
        ours = kernels.project(linear, *given, residual.clone()) - residual
        assert error(ours, expected) < ERRORS[mode]
        assert error(ours, expected) > 1e-4 or (mode == "bridged" and rows < 128), "it did round"
        if not isinstance(kernels, BridgedKernels):
            assert torch.equal(kernels.project(linear, x[-1:], *given[1:]), kernels.project(linear, *given)[-1:])


@pytest.mark.parametrize("bits", [8, 4])
def test_no_sum_overflows(library, bits):
    """AVX2 adds in 16 bits. Rows that match the weights give the largest sums."""
    spikes, signs = torch.eye(64) * 1e4, torch.randn(64, 64).sign()
    weight = torch.cat([spikes, signs, torch.ones(1, 64), -torch.ones(1, 64), spikes + spikes.roll(1, 1)])
    kernels = IntegerKernels(library)
    for linear in (kernels.decoder_linear(weight, bits=bits), kernels.decoder_linear(quantise(weight, bits))):
        largest = weight.norm(dim=1)[:, None] * weight.norm(dim=1)
        assert ((linear(weight) - weight @ weight.T) / largest).abs().max() < (0.02 if bits == 8 else 0.25)


def test_an_outlier_costs_its_neighbours_little(library):
    weight, x = torch.randn(64, 512), torch.randn(8, 512)
    weight[:, 5], x[:, 5] = 0, 60
    assert error(IntegerKernels(library).linear(weight)(x), x @ weight.T) < 0.04


@pytest.mark.parametrize("mode", ["w8a8", "int4", "bfloat16"])
def test_a_row_that_is_not_finite_spoils_only_itself(library, mode):
    kernels, x = make(library, mode), torch.randn(4, 70)
    x[1, 3], x[2] = torch.nan, 0
    y = kernels.decoder_linear(torch.randn(40, 70), bits=kernels.bits)(x)
    assert (y.isnan().all(1).tolist(), y[2].abs().max() < 1e-12) == ([False, True, False, False], True)


@pytest.mark.parametrize(
    ("form", "group", "has_zeros", "is_shuffled"),
    [("int8", 208, False, False), ("int8", 32, True, False), ("int8", 16, False, False), ("int4", 64, True, True),
     ("int4", 128, False, False), ("int4", 16, True, False)],
)  # fmt: skip
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_checkpoints_codes_are_multiplied_as_they_are(library, form, group, has_zeros, is_shuffled, dtype):
    most, groups = 128 if form == "int8" else 8, torch.arange(200) // group
    scales, zeros = (torch.rand(70, 13) + 0.5).to(dtype), torch.randint(-3, 4, (70, 13)) if has_zeros else None
    codes = torch.randint(-most, most, (70, 200), dtype=torch.int8)
    weight = Quantised.grouped(form, codes, scales, zeros, groups[torch.randperm(200)] if is_shuffled else groups)
    linear, x = IntegerKernels(library).decoder_linear(weight), torch.randn(15, 200)
    assert isinstance(linear, IntegerLinear) == ((form, group) != ("int4", 16))
    assert error(linear(x), x @ weight.weights().T) < 0.02


@pytest.mark.parametrize("kind", [CompiledKernels, IntegerKernels])
def test_a_rounded_table_is_its_own_embedding(library, kind):
    kernels, weight, indices = kind(library), torch.randn(70, 100), torch.tensor([69, 0, 33])
    kernels.bits = 4
    table = kernels.table(weight)
    assert 1e-3 < error(table.rows(indices), weight[indices]) < 0.012


@pytest.mark.parametrize("mode", ["w8a8", "bfloat16", "bridged"])
@pytest.mark.parametrize(("size", "lengths"), [(64, [256]), (80, [131, 7, 200]), (24, [129, 128])])
def test_the_towers_attention(library, mode, size, lengths):
    kernels, (q, k, v) = make(library, mode), torch.randn(sum(lengths), 3, 2, size).unbind(1)
    angles = torch.randn(len(q), size // 2).repeat(1, 2)
    for rotation in (None, (angles.cos(), angles.sin())):
        ours = kernels.attend_images(q.clone(), k.clone(), v, runs(lengths), size**-0.5, rotation)
        expected = REFERENCE.attend_images(q, k, v, runs(lengths), size**-0.5, rotation)
        assert 1e-4 < error(ours, expected) < (0.025 if mode == "w8a8" else 0.008)
        if not isinstance(kernels, BridgedKernels):
            first = [x[: lengths[0]].clone() for x in (q, k, v, *(rotation or ()))]
            assert torch.equal(
                kernels.attend_images(*first[:3], runs(lengths[:1]), size**-0.5, first[3:]), ours[: lengths[0]]
            )


@pytest.mark.parametrize("mode", ["w8a8", "bfloat16"])
@pytest.mark.parametrize("sink", [0, 191, 192, 610])
def test_the_towers_attention_with_one_key_that_draws_most_of_it(library, mode, sink):
    q, k, v = torch.randn(3, 611, 2, 72)
    q[..., 0], k[..., 0] = 8, 0
    k[sink, :, 0] = 8
    given = (runs([611]), 72**-0.5)
    expected = REFERENCE.attend_images(q, k, v, *given)
    assert error(make(library, mode).attend_images(q, k, v, *given), expected) < 0.025


@pytest.mark.parametrize("mode", ["w8a8", "bfloat16"])
@pytest.mark.parametrize("spoilt", range(3))
def test_an_image_that_is_not_finite_spoils_only_itself(library, mode, spoilt):
    qkv = torch.randn(3, 400, 1, 64)
    qkv[spoilt, 7, 0, 3] = torch.nan
    first, second = make(library, mode).attend_images(*qkv, runs([200, 200]), 0.125).split(200)
    assert (first[7].isnan().any(), second.isfinite().all()) == (True, True)


@pytest.mark.parametrize("mode", ["float16 cache", "bfloat16 cache", "int8 cache", "bfloat16", "bridged"])
@pytest.mark.parametrize(("heads", "lengths"), [(Heads(14, 2, 24), [40, 23]), (Heads(2, 1, 72), [700])])
def test_decoders_in_fewer_bits(library, mode, heads, lengths):
    kernels = CompiledKernels(library) if "cache" in mode else make(library, mode)
    if "cache" in mode:
        kernels.cache_dtype = getattr(torch, mode.split()[0])
    expected = torch.cat(run_in_chunks(REFERENCE, heads, 16, 300, lengths, seed=0))
    ours, rechunked = (torch.cat(run_in_chunks(kernels, heads, 16, 300, lengths, seed)) for seed in (1, 2))
    assert 1e-5 < error(ours, expected) < (0.002 if mode == "float16 cache" else 0.03)
    assert torch.equal(ours, rechunked) or mode == "bridged"


@pytest.mark.parametrize("version", compiled_versions()[:1])
def test_128_threads_give_the_same_bits(version):
    def results():
        torch.manual_seed(0)
        kernels, (q, k, v) = IntegerKernels(Library(version)), torch.randn(3, 300, 2, 64)
        linear = kernels.decoder_linear(torch.randn(4200, 96), bits=4)
        products = [linear(torch.randn(rows, 96)) for rows in (1, 40)]
        decoded = run_in_chunks(kernels, Heads(2, 1, 16), 16, None, [600], seed=5)
        return [*products, kernels.attend_images(q, k, v, runs([300]), 0.1), *decoded]

    expected, threads = results(), torch.get_num_threads()
    torch.set_num_threads(128)
    try:
        assert_close(results(), expected, atol=0, rtol=0)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("version", compiled_versions()[:1])
def test_rounded_weights_are_kept_and_never_misread(version, tmp_path, caplog):
    weight, x, calls = torch.randn(256, 256), torch.randn(3, 256), []

    class Counting(Library):
        def call(self, operation, arguments):
            calls.append(operation)
            super().call(operation, arguments)

    def product(weight, folder=tmp_path, capacity=2**20):
        calls.clear()
        kernels = IntegerKernels(Counting(version), cache=WeightCache(str(folder), capacity))
        return kernels.decoder_linear(weight, bits=4)(x).tolist(), "round" in calls

    expected, _ = product(weight)
    assert product(weight) == (expected, False)
    (path,) = tmp_path.iterdir()
    for damaged in (b"", path.read_bytes()[:-9], b"x" + path.read_bytes()[1:]):
        path.write_bytes(damaged)
        assert [product(weight), product(weight)] == [(expected, True), (expected, False)]
    assert product(-weight, capacity=50_000)[1]
    assert len(list(tmp_path.iterdir())) == 1, "the older one made room"
    (tmp_path / "file").touch()
    assert product(weight, tmp_path / "file/below") == (expected, True)
    assert "Quantised weights are not being saved" in caplog.text
