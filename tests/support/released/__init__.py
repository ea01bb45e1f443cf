"""Files that the release at commit 0043d75 wrote, by `write.py`, and what its checkpoint holds."""

from pathlib import Path

FOLDER = Path(__file__).parent
FORMAT_4 = {
    "engine": bytearray(b"ftrt stands for an engine"),
    "input_names": ["at", "x"],
    "output_names": ["output_0", "output_1", "x_after"],
    "input_flattener": {"schema": [1, 0, None], "size": 2},
    "output_flattener": {"schema": {"rows": 1, "label": 0}, "size": 2},
    "format_version": 4,
    "signature": {
        "inputs": [
            {"name": "at", "dtype": "int64", "min_shape": (2,), "opt_shape": (2,), "max_shape": (2,)},
            {"name": "x", "dtype": "float32", "min_shape": (1, 3, 4), "opt_shape": (2, 3, 4), "max_shape": (4, 3, 4)},
        ],
        "outputs": [
            {"name": "output_0", "dtype": "int64", "on_host": False, "trims": []},
            {"name": "output_1", "dtype": "float32", "on_host": False, "trims": []},
            {"name": "x_after", "dtype": "float32", "on_host": False, "trims": []},
        ],
        "input_structure": ["list", [["tensor", 1], ["tensor", 0], ["constant", 2]]],
        "output_structure": ["dict", [["tensor", 1], ["tensor", 0]], ["rows", "label"]],
        "conditions": [],
        "overflow_sites": [],
        "index_sites": ['in model.py line 4:\n  return {"rows": F.interpolate(x, 7)[:, at], "label": x.argmax(1)}'],
        "is_replayable": True,
        "fault_reasons": [""],
        "written_inputs": [1],
        "parameters": ["x", "at", "gain"],
        "keyword_only": 1,
        "dla_core": 0,
        "precision": "float32",
        "output_shapes": [["x.shape[0]", 4], ["x.shape[0]", 2, 7], ["x.shape[0]", 3, 4]],
        "empty_calls": None,
    },
    "built_with": "TensorRT-RTX 1.7.1.116 on sm_86",
    "target": "sm_86",
    "routes": [
        {
            "op": "F.interpolate(float32[?, 3, 4])",
            "where": "model.py line 4",
            "route": "layer",
            "reason": "it samples where torch does, as probed on the reference evaluator",
        }
    ],
    "engine_size": 25,
    "checksum": "214abe943fccb6bd682ae2b46b1b32b4f5bf85efc0b99eee370ce2020dc99534",
}
