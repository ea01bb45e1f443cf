"""Complex tensors, which an engine holds as pairs of real ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    Net,
    as_module,
    assert_matches_eager,
    assert_points_at,
    assert_same,
    checked_conversions,
    convert,
    floats,
    on_device,
    refusal,
    runner,
)
from torch2trt._ir.signature import Signature
from torch2trt.trt_module import engine_of


def complexes(*shape):
    return torch.complex(floats(*shape), floats(*shape))


def test_arithmetic():
    def model(a, b, x):
        return (
            *(a * b, a / b, a + x, x - a, 2j * a + (1 - 3j), a / (2 + 1j), x / a, a.conj() * b, a.conj().imag, a**3),
            *(
                a.abs(),
                a.angle(),
                a.exp(),
                a.log(),
                a.sqrt(),
                a.sgn(),
                torch.polar(x.abs(), x),
                x * 1j,
                a == b,
                x.angle(),
            ),
            *(a.sum(0), a.mean(), a.var(1), torch.linalg.vector_norm(a, dim=0), a @ b.mH, torch.where(x > 0, a, x)),
        )

    with checked_conversions():
        assert_matches_eager(model, complexes(3, 4), complexes(3, 4), floats(4))


def test_arithmetic_that_leaves_the_finite_numbers_fails_the_call():
    """Eager gives (nan, inf) for 1j / 0 and (inf, 0) for exp(100), where real arithmetic gives other parts."""

    def model(x):
        return torch.complex(x[0], x[1]) / torch.complex(x[2], x[2]), torch.complex(x[3], x[1]).exp().imag

    x = on_device(floats(4, 5))
    run = runner(convert(model, x))
    assert_same(run(x), model(x), 1e-5)
    for row, value in (2, 0.0), (3, 100.0):
        with pytest.raises(ValueError, match="Complex arithmetic"):
            run(x.index_fill(0, on_device(torch.tensor(row)), value))


def test_a_division_by_real_zeros_is_eagers():
    def model(z, w):
        return torch.where(z.abs() > 0, z / z.abs(), 0), torch.view_as_real(w / z.abs())

    assert_matches_eager(model, complexes(4), complexes(4), also=[[complexes(4) * 0, complexes(4)]])


def test_what_a_mask_leaves_out_may_be_infinite():
    def model(x):
        kept = x[x > 0]
        return (1 / torch.complex(kept, kept)).real

    assert_matches_eager(model, torch.tensor([2.0, 0, 1, 0]), also=[[torch.zeros(4)]])


def test_arithmetic_that_stays_finite_has_no_check():
    assert not engine_of(convert(lambda z: torch.fft.fft(z * z + 1).abs(), complexes(2, 4))).signature.index_sites


def test_complex_inputs_and_results_with_dynamic_shapes():
    def model(z):
        y = z.new_zeros(z.shape[0], 6)
        y[:, 1:3] = z[:, :2] * z.shape[1]
        y.real[:, 0] += 1
        return y, torch.cat([z, z.real], 1).flip(1), F.pad(z.t(), [1, 2], value=2), z.to(torch.complex128), z

    others = [[complexes(1, 2)], [complexes(4, 7).conj()]]
    converted = assert_matches_eager(model, complexes(2, 3), also=others, min_shapes=[(1, 2)], max_shapes=[(4, 7)])
    assert tuple(converted.network.get_input(0).shape) == (-1, -1, 2)
    signature = engine_of(converted).signature
    assert Signature.from_dict(signature.to_dict()).inputs == signature.inputs


def test_rotary_embeddings_for_any_length():
    def rotate(x, turns):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns[: x.shape[1], None]).flatten(3)

    model = Net(rotate, turns=torch.polar(torch.ones(9, 2), floats(9, 2)))
    shapes = {"min_shapes": [(1, 1, 3, 4)], "max_shapes": [(2, 9, 3, 4)]}
    assert_matches_eager(model, floats(2, 5, 3, 4), also=[[floats(1, 1, 3, 4)], [floats(2, 9, 3, 4)]], **shapes)


def test_layers_with_complex_weights():
    def model(z, linear, convolution, modes):
        return linear(z), convolution(z), torch.einsum("bix,iox->box", z, modes)

    layers = {"linear": nn.Linear(5, 2, dtype=torch.cfloat), "convolution": nn.Conv1d(3, 2, 2, dtype=torch.cfloat)}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches_eager(Net(model, **layers, modes=nn.Parameter(complexes(3, 4, 5))), complexes(2, 3, 5))


def test_a_write_to_a_complex_input_reaches_the_caller():
    z = on_device(complexes(3))
    want = z * 1j
    runner(convert(lambda z: z.mul_(1j).abs(), z.clone()))(z)
    assert_same(z, want, 1e-6)


def test_a_branch_between_complex_results():
    z = complexes(4)
    assert_matches_eager(lambda z: z * 2 if z.abs().sum() > 3 else z.conj() + 1, z * 3, also=[[z / 9]])


def test_verify_judges_both_parts():
    z = on_device(complexes(4, 4))
    converted = convert(lambda z: z * z, z)
    assert torch2trt.verify(as_module(lambda z: z * z), converted)
    assert not torch2trt.verify(as_module(lambda z: (z * z).conj()), converted)


def test_each_op_without_a_rule_is_refused_at_its_line():
    def model(z):
        first = z.cumprod(0).abs()
        return first, z.acos()

    message = refusal(model, complexes(3))
    assert message.count("no converter for complex numbers") == 2
    assert_points_at(message, "z.cumprod(0)")
    assert_points_at(message, "z.acos()")
