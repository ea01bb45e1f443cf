"""INT8: its data, its caches and the calibrator."""

import contextlib
import json
import shutil
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import Net, as_module, assert_same, convert, floats, layer_types, needs_half, on_device, runner
from support.calibrator import convolved, recorded_tables
from support.qdq import steps
from support.released import FOLDER, int8
from torch2trt import _trt
from torch2trt._build import definition
from torch2trt._build.int8 import calibrator, placement
from torch2trt._build.int8.batches import Batches
from torch2trt._build.int8.cache import CalibrationCache
from torch2trt._build.int8.calibrating import calibrating
from torch2trt._build.interface import Placed
from torch2trt._capture import capture
from torch2trt._driver import precautions
from torch2trt._ir.ports import Input
from torch2trt._ir.structure import Structure
from torch2trt._rewrite import simplified
from torch2trt._rewrite.int8.choice import quantizable
from torch2trt.dataset import ListDataset

IMAGES = floats(6, 4, 8, 8)
CPU = torch.device("cpu")


def body(x, first, norm, second, up, linear):
    y = norm(first(x)).relu()
    y = (second(y) + y).relu()
    return up(y), linear(y.flatten(2))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = {"first": nn.Conv2d(4, 8, 3, padding=1), "norm": nn.BatchNorm2d(8), "second": nn.Conv2d(8, 8, 1)}
    return as_module(Net(body, **layers, up=nn.ConvTranspose2d(8, 2, 2, 2), linear=nn.Linear(64, 3)))


def errors(converted, model, x):
    """As shares of each result's range."""
    with torch.no_grad():
        pairs = zip(runner(converted)(on_device(x)), model(on_device(x)))
        return [float((got - want).abs().max() / (want.max() - want.min())) for got, want in pairs]


@pytest.mark.parametrize("fp16_mode", [False, pytest.param(True, marks=needs_half)])
@pytest.mark.parametrize("route", ["auto", pytest.param("calibrator", marks=pytest.mark.gpu)])
def test_is_close_to_eager(model, fp16_mode, route, monkeypatch):
    monkeypatch.setattr(placement, "_DEFAULT_TOLERANCE", 1)
    if route == "calibrator" and not _trt.has_calibrator():
        pytest.skip("needs TensorRT's calibrator")
    seen = torch.cat([IMAGES, IMAGES.flip(2)])  # a value beyond the calibrated range would be clipped
    options = {"int8_mode": True, "int8_calib_dataset": seen, "fp16_mode": fp16_mode, "max_batch_size": 6}
    if _trt.has_calibrator():  # its default clips within the data too
        options["int8_calib_algorithm"] = torch2trt.trt.CalibrationAlgoType.MINMAX_CALIBRATION
    converted = convert(model, torch.ones(1, 4, 8, 8), int8_route=route, **options)
    assert max(errors(converted, model, IMAGES.flip(2))) < 0.03
    if route == "auto":
        assert layer_types(converted).count("QUANTIZE") == 8  # each product's activations and weights
        assert min(errors(converted, model, IMAGES)) > 0.002


def test_q_and_dq_round_and_saturate():
    model, data = nn.Conv2d(1, 8, 1, bias=False), torch.full((1, 1, 1, 4), 2.0)
    nn.init.ones_(model.weight)
    converted = convert(model, data, int8_mode=True, int8_calib_dataset=data)
    steps = runner(converted)(torch.tensor([[[[0.4, 7.6, 250, -250]]]]) * 2 / 127) * 127 / 2
    assert steps[0, 0, 0].tolist() == pytest.approx([0, 8, 127, -128], abs=1e-4)


def test_names_stay_in_turn_for_a_cache_from_the_release(tmp_path):
    """The file knows a dynamic axis by its input's name."""

    def names_for(given):
        return convert(model, xs, input_names=given, int8_mode=True, int8_calib_cache=path, **shapes).input_names

    model = as_module(Net(lambda xs, conv: (conv(xs["b"]), -xs["a"]), conv=nn.Conv2d(4, 8, 1)))
    path, xs = tmp_path / "ranges.json", {"b": IMAGES[:1], "a": floats(2)}
    shapes = {"max_shapes": [{"b": IMAGES[:2].shape, "a": (2,)}]}
    names_for(Placed(["b", "a"]))
    path.write_text(json.dumps({key: x for key, x in json.loads(path.read_text()).items() if key != "follows_python"}))
    with pytest.warns(UserWarning, match="input_names still gives a to 'b', b to 'a'"):
        assert names_for(["b", "a"]) == ["b", "a"]
    path.unlink()
    assert [names_for(["b", "a"]) for _ in range(2)] == [["a", "b"]] * 2


def test_the_cache_stands_for_the_data_and_is_for_one_model(tmp_path):
    def converted(model, **options):
        return convert(model, torch.ones(1, 4, 8, 8), int8_mode=True, int8_calib_cache=path, **options)

    path, model = tmp_path / "ranges.json", as_module(Net(lambda x, conv: [conv(x)], conv=nn.Conv2d(4, 8, 1)))
    converted(model, int8_calib_dataset=IMAGES * 50)
    saved = path.read_bytes()
    assert max(errors(converted(model), model, IMAGES[:1] * 50)) < 0.03
    with pytest.raises(ValueError, match="calibrated for another model"):
        converted(nn.Conv2d(4, 8, 1), int8_calib_dataset=IMAGES)
    assert path.read_bytes() == saved


@pytest.mark.rtx
def test_ranges_that_the_release_saved_stand_for_the_data(tmp_path):
    path = shutil.copy(FOLDER / "ranges.json", tmp_path)
    assert steps(int8.convert(path)) == steps(int8.convert(None, int8_calib_dataset=int8.IMAGE)) != []


@pytest.mark.rtx
@pytest.mark.skipif(torch.__version__ < "2.11", reason="older torch traces the crop otherwise than the file has it")
def test_ranges_that_the_release_saved_for_branches_on_sizes_are_taken(tmp_path):
    old, new = shutil.copy(FOLDER / "ranges_of_a_crop.json", tmp_path), tmp_path / "new.json"
    int8.convert_crop(new, int8_calib_dataset=int8.IMAGE)
    engines = int8.convert_crop(old), int8.convert_crop(new)
    as_released, followed = map(runner, engines)
    assert steps(engines[0]) == steps(engines[1]) != []
    assert followed(int8.IMAGE[..., :6]).shape == (1, 2, 6, 6)
    with pytest.raises(ValueError, match="valid only where"):
        as_released(int8.IMAGE[..., :6])


@pytest.mark.rtx
@pytest.mark.skipif(torch.__version__ < "2.11", reason="older torch traces the script otherwise than the file has it")
def test_ranges_that_the_release_saved_for_a_scripted_function_are_taken(tmp_path):
    as_released = int8.convert_script(shutil.copy(FOLDER / "ranges_of_a_script.json", tmp_path))
    assert steps(as_released) == steps(int8.convert_script(None)) != []


@pytest.mark.rtx
@pytest.mark.skipif(torch.__version__ < "2.11", reason="the file has a newer torch's ops for the GRU")
def test_ranges_that_the_release_saved_for_ops_that_are_now_captured_otherwise_are_taken(tmp_path):
    run = runner(int8.convert_reader(shutil.copy(FOLDER / "ranges_of_a_reader.json", tmp_path)))
    torch.testing.assert_close(run(int8.IMAGE), int8.Reader().eval()(int8.IMAGE), rtol=0, atol=0.05)
    with pytest.raises(Exception, match="_assert_async fails"):
        run(int8.IMAGE - 1)


@pytest.mark.rtx
@pytest.mark.skipif(torch.__version__ < "2.11", reason="the file has a newer torch's form of the size")
def test_ranges_that_the_release_saved_for_reordered_float_arithmetic_are_taken(tmp_path):
    as_released = int8.convert_stretched(shutil.copy(FOLDER / "ranges_of_a_stretch.json", tmp_path))
    assert steps(as_released) == steps(int8.convert_stretched(None, int8_calib_dataset=int8.IMAGE * 2)) != []
    assert runner(as_released)(torch.ones(1, 3, 8, 12)).shape[3] == int(12 * 0.7 * 10) == 83


@pytest.mark.rtx
@pytest.mark.skipif(not torch.__version__.startswith("2.5"), reason="the file is from torch 2.5")
def test_ranges_that_the_release_saved_for_a_head_of_too_many_rows_are_taken(tmp_path):
    as_released = int8.convert_head(shutil.copy(FOLDER / "head.json", tmp_path))
    assert steps(as_released) == steps(int8.convert_head(None)) != []


@pytest.mark.rtx
def test_a_calibrators_table_that_the_release_saved_is_taken(tmp_path, monkeypatch):
    """Its owner covers each layer's name and type. So to lower these ops otherwise is to refuse users' files."""
    tables = []

    def calibrating(builder, config, batches, algorithm, cache):
        tables.append(cache.read())
        return contextlib.nullcontext()

    monkeypatch.setattr(_trt, "has_calibrator", lambda: True)
    monkeypatch.setattr(_trt, "version", lambda: int8.TENSORRT)
    monkeypatch.setattr(definition, "calibrating", calibrating)
    int8.convert(shutil.copy(FOLDER / "table.json", tmp_path))
    assert tables == [int8.TABLE]
    int8.convert_padded(shutil.copy(FOLDER / "table_of_a_padding.json", tmp_path))
    int8.convert_quotients(shutil.copy(FOLDER / "table_of_quotients.json", tmp_path))
    assert [table.splitlines() for table in tables[1:]] == [[int8.TABLE]] * 2


@pytest.mark.rtx
def test_a_table_for_a_network_with_no_safeguards_fits_the_one_with_them(tmp_path, monkeypatch):
    tables = recorded_tables(monkeypatch)
    body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
    model, x = as_module(Net(lambda x, body: body(x.sqrt()), body=body)), IMAGES.abs()
    options = {"int8_mode": True, "int8_calib_cache": tmp_path / "table.json", "int8_route": "calibrator"}
    with monkeypatch.context() as released:
        released.setattr(precautions, "with_safeguards", lambda request: request)
        convert(model, x, **options)
    converted = convert(model, x, **options)
    assert convolved(converted.network) != list(tables[0])
    assert [tables[1].get(name) for name in convolved(converted.network)] == ["0", "1", "2", "3"]
    with pytest.raises(ValueError, match="NaN"):
        runner(converted)(-x)


def test_a_size_times_a_float_is_written_as_in_the_digests_that_the_release_saved():
    x = torch.ones(1, 1, 8)
    structure, samples = Structure.of([x], "inputs")
    ports = [Input("x", x.dtype, (1, 1, 4), (1, 1, 8), (1, 1, 16))]
    captured = capture(lambda x: F.interpolate(x, torch.sym_int(x.shape[2] * 0.7)), structure, samples, ports)
    (product,) = captured.graph.outputs[0].shape[2].args
    assert (product.op, product.args[0]) == ("*", 0.7)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("TRT-8503-EntropyCalibration2\n", "not a calibration cache"),
        (json.dumps({"format_version": 3, "owner": "a", "calibration": 0}), "Upgrade torch2trt"),
    ],
)
def test_another_file_is_not_taken_for_a_cache(tmp_path, text, reason):
    (tmp_path / "cache").write_text(text)
    with pytest.raises(ValueError, match=reason):
        CalibrationCache(tmp_path / "cache", "a").read()


def test_indices_and_coordinates_are_not_quantised():
    def forward(x, conv):
        scores = conv(x)
        places = scores.flatten(2).argmax(2)
        columns = torch.arange(3000.0, 3008, device=x.device)
        return scores, places, places * 1001.0, columns + (scores > 9), x[0, 0] @ (x[0, 1] * 0 + 1)

    model, x = as_module(Net(forward, conv=nn.Conv2d(4, 8, 1))), on_device(IMAGES[:1])
    scores, places, *exact = runner(convert(model, x, int8_mode=True, int8_calib_dataset=IMAGES))(x)
    assert_same(places, scores.flatten(2).argmax(2), 0)
    assert_same(exact, [places * 1001.0, *model(x)[3:]], 1e-5)


def test_only_what_lies_between_products_is_left_to_the_calibrator():
    def forward(x, first, second, flow, last):
        y = first(x).relu()
        y = F.max_pool2d(second(y) + y, 1)
        grid = flow(y).permute(0, 2, 3, 1) + torch.linspace(-1, 1, 8)[:, None]
        return last(F.grid_sample(y, grid, align_corners=False)).sigmoid() * 640

    model = Net(
        forward, **{name: nn.Conv2d(4, 2 if name == "flow" else 4, 1) for name in forward.__code__.co_varnames[1:5]}
    )
    port = Input("x", torch.float32, *[IMAGES.shape] * 3)
    graph = simplified(capture(model, *Structure.of([IMAGES], ""), [port])).graph
    chosen = [node.op.overloadpacket.__name__ for node in graph.nodes if node in quantizable(graph)]
    assert chosen == ["convolution", "relu", "convolution", "add", "max_pool2d_with_indices", *["convolution"] * 2]


def port(low, high=None):
    return Input("x", torch.float32, (low, 4, 8, 8), (low, 4, 8, 8), (high or low, 4, 8, 8))


FORMS = {
    "lists of batched tensors": [[x[None]] for x in IMAGES],
    "lists of unbatched ones": [[x] for x in IMAGES],
    "bare tensors": list(IMAGES.double()),
    "one stacked tensor": IMAGES,
    "a dataset": ListDataset([(x[None],) for x in IMAGES]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data(form):
    assert_same(list(Batches(FORMS[form], [port(1, 3)], CPU)), [[x[None]] for x in IMAGES], 0)
    assert_same(list(Batches(FORMS[form], [port(4)], CPU)), [[IMAGES[:4]], [IMAGES[[4, 5, 0, 1]]]], 0)


@pytest.mark.parametrize(
    ("data", "error", "text"),
    [
        (iter(IMAGES), TypeError, "needs a length"),
        ([], ValueError, "is empty"),
        ([(x, torch.tensor(1)) for x in IMAGES], ValueError, "Leave labels out"),
        (IMAGES[..., :5], ValueError, r"Item 0 .* \(1, 4, 8, 5\), but the engine takes"),
        (IMAGES.byte(), TypeError, "has torch.uint8 for x"),
        (list(IMAGES.numpy()), TypeError, "is a ndarray"),
    ],
)
def test_bad_data(data, error, text):
    with pytest.raises(error, match=text):
        list(Batches(data, [port(1)], CPU))


def test_a_constant_sample_is_no_calibration_data():
    with pytest.warns(UserWarning, match="values are all the same"):
        assert torch2trt.check(as_module(nn.Conv2d(4, 8, 1)), on_device([torch.ones(1, 4, 8, 8)]), int8_mode=True)


def test_a_dataset_gives_the_sample_and_the_shape_range():
    items = on_device([[floats(1, 4, size, 8)] for size in (5, 9, 7)])
    converted = torch2trt.torch2trt(torch.relu, ListDataset(items))
    assert "float32[1, 4, 5..9, 8]" in repr(converted)
    assert_same(runner(converted)(*items[1]), items[1][0].relu(), 0)
    with pytest.raises(ValueError, match="empty dataset"):
        torch2trt.torch2trt(torch.relu, ListDataset())


class TestTheCalibratorWithAStandInBuilder:
    @pytest.fixture
    def calibrate(self, monkeypatch):
        """Drives the calibrator as TensorRT does, and gives what it was fed."""
        flags = types.SimpleNamespace(INT8="int8", OBEY_PRECISION_CONSTRAINTS="obey")
        monkeypatch.setattr(_trt, "library", lambda: types.SimpleNamespace(BuilderFlag=flags))
        monkeypatch.setattr(calibrator, "_as_bound", lambda x: x)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

        def calibrate(batches, path=None):
            profile = types.SimpleNamespace(set_shape=lambda *shapes: None)
            builder, fed = types.SimpleNamespace(create_optimization_profile=lambda: profile), []
            config = types.SimpleNamespace(set_flag=lambda _: None, set_calibration_profile=lambda _: None)
            with calibrating(builder, config, batches, None, CalibrationCache(path, "owner")):
                if config.int8_calibrator.read_calibration_cache() != b"table":
                    while config.int8_calibrator.get_batch([batches.ports[-1].name]):
                        fed += config.int8_calibrator._on_the_gpu
                    config.int8_calibrator.write_calibration_cache(memoryview(b"table"))
            return fed

        return calibrate

    def test_inputs_go_by_name_and_the_table_is_kept(self, calibrate, tmp_path):
        unused = Input("unused", torch.float32, (), (), ())
        batches = Batches([(torch.tensor(0.0), x) for x in IMAGES], [unused, port(1)], CPU)
        assert_same(torch.cat(calibrate(batches, tmp_path / "cache")), IMAGES, 0)
        assert calibrate(batches, tmp_path / "cache") == []

    def test_other_shapes_are_left_out(self, calibrate):
        with pytest.warns(UserWarning, match="1 of 3 batches were left out"):
            assert len(calibrate(Batches([IMAGES[:1], IMAGES[:2], IMAGES[:1]], [port(1, 2)], CPU))) == 2

    def test_the_batch_that_is_checked_is_the_one_that_is_fed(self, calibrate):
        class Cropping(list):
            def __getitem__(self, number):
                reads.append(number)
                return IMAGES[: 1 if number and reads.count(number) > 1 else 2]

        reads = []
        assert [len(x) for x in calibrate(Batches(Cropping(range(3)), [port(1, 2)], CPU))] == [2, 2, 2]

    def test_a_bad_item_fails_the_conversion_and_saves_nothing(self, calibrate, tmp_path):
        with pytest.raises(ValueError, match="Item 1"):
            calibrate(Batches([IMAGES[:1], IMAGES[:2]], [port(1)], CPU), tmp_path / "cache")
        assert not list(tmp_path.iterdir())
