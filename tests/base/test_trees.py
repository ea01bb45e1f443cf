"""Walks over nested arguments."""

from collections import OrderedDict, namedtuple

import torch

from torch2trt._base.trees import leaves, replace_leaves


def test_leaves_are_listed_in_the_order_in_which_they_are_replaced():
    pair = namedtuple("Pair", "first second")
    tree = [0, OrderedDict(b=pair(1, "text"), a=slice(2, None, 3)), (torch.Size([4, 5]), [[6]], 0.5)]
    assert leaves(int, tree) == list(range(7))
    assert replace_leaves(int, range(7), tree) == tree
    assert leaves(int, 3) == [3] and leaves(int, "3") == []
