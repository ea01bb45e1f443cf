"""torch.fft, stft and istft."""

import math

import pytest
import torch
from torch import fft, nn

import torch2trt
from support import Net, assert_matches_eager, assert_same, checked_conversions, convert, floats, on_device, runner
from torch2trt._build import tf32
from torch2trt._trt import layer_type, layers_of

TOLERANCE = 2e-5


def ranges(low, high):
    return {"min_shapes": [low], "max_shapes": [high]}


def every_kind(x):
    z = torch.complex(x, x.flip(-1) / 2)
    spectrum = fft.rfft2(x, norm="ortho")
    return (
        *(fft.fft(z, norm="ortho"), fft.ifft(x, 9, 1), fft.ihfft(x), fft.hfft(fft.ihfft(x, 10), norm="forward")),
        *(spectrum, fft.irfft2(spectrum, x.shape[-2:], norm="ortho"), fft.fftshift(fft.ifftn(z, dim=(0, 2)))),
    )


def test_every_kind_of_transform():
    with checked_conversions():
        assert_matches_eager(every_kind, floats(2, 6, 7), tolerance=TOLERANCE)


ROLLS = {
    "three axes": lambda a, b: fft.fftshift(torch.complex(a, b)),
    "two axes": lambda a, b: fft.ifftshift(torch.complex(a, b), (1, 2)),
    "flat": lambda a, b: torch.complex(a, b).roll(3),
    "real": lambda a, b: torch.stack([fft.fftshift(a), fft.ifftshift(b)], -1),
}


@pytest.mark.parametrize("name", ROLLS)
def test_rolled_tensors_are_stacked(name):
    """Each has its own engine, since TensorRT 8.5 has ended the process on them together."""
    assert_matches_eager(ROLLS[name], floats(2, 6, 7), floats(2, 6, 7), tolerance=0)


def test_transforms_along_dynamic_axes():
    def model(x):
        return *every_kind(x), fft.fftfreq(x.shape[-1], 0.5, device=x.device), fft.rfftfreq(x.shape[1], device=x.device)

    others = [[floats(1, 2, 2)], [floats(3, 12, 13)], [floats(2, 9, 10)]]
    assert_matches_eager(model, floats(2, 6, 7), also=others, tolerance=TOLERANCE, **ranges((1, 2, 2), (3, 12, 13)))


def assert_as_exact_as_float32(got, want):
    assert (got.to(want.dtype) - want).abs().max() < 3e-6 * want.abs().max()


def test_long_transforms_are_exact_and_have_no_square_table():
    """A product of two factors, of four, of a small and a large prime, and a prime."""
    signals = on_device([floats(2, length) for length in (400, 20000, 2 * 521, 4099)])
    converted = convert(lambda *xs: [fft.rfft(x) for x in xs], *signals)
    for got, x in zip(runner(converted)(*signals), signals):
        assert_as_exact_as_float32(got, fft.rfft(x.double()))
        assert not got[:, 0].imag.any()
    constants = [layer.get_output(0).shape for layer in layers_of(converted.network) if layer_type(layer) == "CONSTANT"]
    assert max(map(math.prod, constants)) <= 20000


@pytest.mark.parametrize("longest", [600, 50000])  # the squares of the second leave int32
def test_a_long_dynamic_length(longest):
    run = runner(convert(fft.rfft, floats(1, 200), **ranges((1, 1), (1, longest))))
    for length in (1, 131, longest):
        x = on_device(floats(1, length))
        assert_as_exact_as_float32(run(x), fft.rfft(x.double()))


def test_transforms_of_the_rows_that_a_mask_picks():
    x = floats(9, 6)
    x[0] = x[0].abs()  # eager's transform needs a row
    assert_matches_eager(lambda x: fft.irfft(fft.rfft(x[x[:, 0] > 0]) * 1j), x)


def test_a_causal_convolution_by_transforms():
    def convolve(x, kernel):
        size = 2 * x.shape[-1]
        return fft.irfft(fft.rfft(x, size) * fft.rfft(kernel[:, : x.shape[-1]], size), size)[..., : x.shape[-1]]

    model, others = Net(convolve, kernel=floats(2, 40) / 8), [[floats(1, 2, 2)], [floats(1, 2, 40)]]
    assert_matches_eager(model, floats(1, 2, 9), also=others, tolerance=TOLERANCE, **ranges((1, 2, 2), (1, 2, 40)))


def test_a_learned_filter_whose_spectrum_is_not_symmetric():
    def filtered(x, weight):
        return fft.irfft2(fft.rfft2(x, norm="ortho") * torch.view_as_complex(weight), x.shape[-2:], norm="ortho")

    assert_matches_eager(Net(filtered, weight=floats(3, 14, 8, 2)), floats(2, 3, 14, 14), tolerance=TOLERANCE)


def log_mel(x, window, bank):
    power = torch.stft(x, 200, 80, window=window, return_complex=True).abs() ** 2
    return (bank @ power).clamp(min=1e-10).log10()


def test_a_log_mel_front_end_for_any_length():
    model = Net(log_mel, window=torch.hann_window(200), bank=torch.rand(8, 101))
    others = [[floats(1, 201)], [floats(2, 1999)]]
    with checked_conversions():
        assert_matches_eager(model, floats(1, 800), also=others, tolerance=TOLERANCE, **ranges((1, 201), (2, 2000)))


@pytest.mark.parametrize("shapes", [{}, ranges((1, 30), (3, 90))], ids=["fixed", "dynamic"])
def test_there_and_back_through_a_spectrogram(shapes):
    def model(x, window):
        settings = {"n_fft": 16, "hop_length": 5, "win_length": 12, "window": window, "normalized": True}
        half, whole = (x.stft(**settings, onesided=side, return_complex=True) for side in (True, False))
        masked = half * half.abs().sigmoid()
        return half, torch.istft(masked, **settings, length=x.shape[1]), whole.istft(**settings, return_complex=True)

    others = [[floats(1, 30)], [floats(3, 89)]] if shapes else []
    assert_matches_eager(Net(model, window=torch.hamming_window(12)), floats(2, 47), also=others, **shapes)


def test_istft_fails_for_a_window_that_leaves_gaps():
    z, window = on_device([torch.stft(floats(32), 8, 4, window=torch.ones(8), return_complex=True), torch.ones(8)])
    run = runner(convert(lambda z, window: torch.istft(z, 8, 4, window=window), z, window))
    with pytest.raises(ValueError, match="windows of istft leave a gap"):
        run(z, window * (window.cumsum(0) < 3))


def test_a_scripted_model():
    def model(x: torch.Tensor):
        return torch.stft(x, 8, window=torch.ones(8, device=x.device), return_complex=True), torch.fft.rfft(x, 20).abs()

    x = on_device(floats(2, 24))
    converted = torch2trt.torch2trt(torch.jit.script(model), [x], **ranges((1, 16), (2, 30)))
    assert_same(runner(converted)(x[:, :19]), model(x[:, :19]), TOLERANCE)


def test_nan_on_its_way_into_a_transform_fails_the_call():
    x = on_device(floats(3, 8).abs())
    run = runner(convert(lambda x: fft.rfft(x.sqrt()).abs(), x))
    assert_same(run(x), fft.rfft(x.sqrt()).abs(), TOLERANCE)
    x[1, 2] = -1
    with pytest.raises(ValueError, match=r"transform meets NaN or an infinity in .*test_fourier\.py"):
        run(x)


def test_a_transform_stays_in_float32_under_fp16_mode():
    model = Net(lambda x, head: (fft.rfft(x), head(fft.rfft(x).abs())), head=nn.Linear(73, 4))
    x = on_device(floats(4, 144))
    spectrum, _ = runner(convert(model, x, fp16_mode=True))(x)
    assert_as_exact_as_float32(spectrum, fft.rfft(x.double()))


def test_a_transform_keeps_tf32_off(monkeypatch):
    monkeypatch.setattr(tf32, "is_available", lambda *_: True)
    monkeypatch.setattr(tf32.Allowed, "in_eager", lambda graph: tf32.Allowed(True, True))
    models = (lambda x: x @ x, lambda x: fft.fft(x @ x), lambda x: x.double() @ x.double())
    engines = [torch2trt.trt_module.engine_of(convert(model, floats(8, 8))) for model in models]
    assert [engine.signature.precision for engine in engines] == ["tf32", "float32", "float32"]
