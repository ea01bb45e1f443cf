"""`python -m torch2trt`."""

from ._cli import run

if __name__ == "__main__":
    run()
