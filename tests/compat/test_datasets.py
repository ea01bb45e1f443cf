"""Datasets and flatteners, as programs written for NVIDIA's torch2trt use them."""

import collections
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from support import Net, assert_same, floats
from torch2trt.dataset import Dataset, FolderDataset, ListDataset, TensorBatchDataset
from torch2trt.flattener import Flattener

Pair = collections.namedtuple("Pair", "first second")


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(params=["list", "batches", "folder"])
def empty(request, tmp_path):
    kinds = {
        "list": ListDataset,
        "batches": TensorBatchDataset,
        "folder": lambda: FolderDataset(tmp_path / "a" / "[b]"),
    }
    return kinds[request.param]()


def test_a_flattener_numbers_tensors_of_every_dtype():
    labels, image = torch.arange(3), torch.zeros(2, dtype=torch.uint8)
    value = collections.OrderedDict(z=[labels], a=Pair(image, 3))
    flattener = Flattener.from_dict(Flattener.from_value(value).dict())
    assert flattener.dict() == {"schema": {"a": (0, None), "z": [1]}, "size": len(flattener)}
    assert list(map(id, flattener.flatten(value))) == [id(image), id(labels)]
    assert flattener.unflatten("xy") == {"a": ("x", None), "z": ["y"]}


def test_a_flattener_takes_a_condition():
    assert Flattener.from_value([(1, 2), [(3,)]], lambda item: isinstance(item, tuple)).schema == [0, [1]]


def test_a_subclass_inherits_the_summaries_of_shapes():
    class Sizes(Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            height, width = [(9, 9), (2, 7), (5, 4)][index]
            return [torch.zeros(1, height, width), {"ids": torch.arange(3), "mode": "fast"}]

    def nested(image, ids):
        return [image, {"ids": ids, "mode": None}]

    data = Sizes()
    assert (data.num_inputs(), data.item_numel(1)) == (2, 17)
    assert data.shapes(flat=True) == [[(1, 9, 9), (1, 2, 7), (1, 5, 4)], [(3,)] * 3]
    assert data.shapes_for_index(1) == nested((1, 2, 7), (3,))
    assert data.min_shapes() == nested((1, 2, 4), (3,))
    assert data.max_shapes(flat=True) == [(1, 9, 9), (3,)]
    assert data.median_numel_shapes() == nested((1, 5, 4), (3,))
    assert data.infer_dynamic_axes() == nested([1, 2], [])


@pytest.mark.parametrize(
    ("second", "message"),
    [([torch.zeros(2)], "same number of axes"), ([1.0], "has a float where"), ([], "must be a list or tuple")],
)
def test_an_item_unlike_the_first_is_named(second, message):
    with pytest.raises((ValueError, TypeError), match=r"dataset\[1\]") as caught:
        ListDataset([[torch.zeros(1, 2)], second]).max_shapes()
    assert message in str(caught.value)


@pytest.mark.parametrize("method", ["min_shapes", "shapes", "median_numel_shapes", "num_inputs"])
def test_an_empty_dataset_says_so(empty, method):
    with pytest.raises(ValueError, match="empty"):
        getattr(empty, method)()


def test_recording_keeps_each_call_as_it_was_made(empty):
    model, frame = Net(lambda x, ids, gain: x.mul_(gain)), torch.zeros(1, 2)
    with empty.record(model):
        for step in range(3):
            model(frame.fill_(step), torch.tensor([step]), 5)
    model(frame, torch.tensor([9]), 5)
    assert_same(list(empty), [(torch.full((1, 2), float(step)), torch.tensor([step]), 5) for step in range(3)], 0)


def test_recording_warns_of_the_arguments_that_it_leaves_out():
    model = nn.Bilinear(1, 1, 1)
    with ListDataset().record(model), pytest.warns(UserWarning, match="not recorded: input2") as cautions:
        model(floats(1), input2=floats(1))
    assert cautions[0].filename == __file__


def test_batches_come_back_one_row_at_a_time():
    x = floats(5, 3)
    data = TensorBatchDataset([x[:2]])
    data.insert((x[2:],))
    assert_same([*data, data[-1]], [[row[None]] for row in (*x, x[-1])], 0)


@pytest.mark.parametrize("item", [[floats(1, 4)], [floats(1, 3).half()], [floats(1, 3)] * 2, [floats(1), floats(2)]])
def test_a_batch_that_does_not_fit_changes_nothing(item):
    data = TensorBatchDataset([floats(2, 3)])
    with pytest.raises(ValueError, match=r"before it are|as long on axis 0"):
        data.insert(item)
    assert len(data) == 2


def test_writers_that_share_a_folder_lose_nothing(tmp_path):
    torch.save([torch.tensor(-1)], tmp_path / "input_1.pth")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: FolderDataset(tmp_path).insert([torch.tensor(n)]), range(20)))
    assert sorted(int(x) for (x,) in FolderDataset(tmp_path)) == list(range(-1, 20))
    assert set(os.listdir(tmp_path)) == {f"input_{n}.pth" for n in range(21)}


def test_an_interrupted_write_leaves_no_item(tmp_path, monkeypatch):
    def save(item, file):
        file.write(b"PK")
        assert not len(FolderDataset(tmp_path))
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(KeyboardInterrupt):
        FolderDataset(tmp_path).insert([floats(2)])
    assert not os.listdir(tmp_path)


def test_an_item_that_could_not_be_read_back_is_not_written(tmp_path):
    with pytest.raises(TypeError, match="only tensors"):
        FolderDataset(tmp_path).insert([floats(2), range(3)])
    assert not os.listdir(tmp_path)


def test_a_file_with_code_or_damage_is_refused_by_name(tmp_path):
    torch.save([LeavesAMark(str(tmp_path / "mark"))], tmp_path / "code.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "code.pth").read_bytes()[:100])
    for index, name in enumerate(["code", "cut"]):
        with pytest.raises(ValueError, match=f"{name}.pth is damaged, or holds more"):
            FolderDataset(tmp_path)[index]
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("lack", [MemoryError, torch.cuda.OutOfMemoryError])
def test_a_lack_of_memory_is_not_taken_for_damage(tmp_path, monkeypatch, lack):
    def load(*_, **__):
        raise lack

    FolderDataset(tmp_path).insert([floats(2)])
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(lack):
        FolderDataset(tmp_path)[0]
