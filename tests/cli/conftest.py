import json

import pytest

from torch2trt._cli import main


@pytest.fixture
def command(capfd):
    def run(line, code=0):
        capfd.readouterr()
        returned = main(line.split())
        out, err = capfd.readouterr()
        assert returned == code and "Traceback" not in err, out + err
        return json.loads(out) if "--json" in line else out + err

    return run
