"""Makes the model that a command names."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import inspect
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch

from .._base.capacity import is_out_of_memory
from .._base.errors import Location, did_you_mean, warn_caller
from .._capture.locations import Locator, call_model
from .._capture.saved_programs.exported import is_exported
from . import hugging_face, machine, model_files, pickled, weight_sets, weights
from .outcome import Exit, Failure

_ZOOS = ("torchvision", "timm")


def load(options: argparse.Namespace) -> Any:
    """In eval mode, with its weights, and on the GPU if there is one."""
    name, arguments = options.model, dict(options.model_arg)
    if options.weights and options.pretrained:
        raise Failure("Give --weights or --pretrained, not both.")
    is_file = _is_a_file(name)
    if options.weights_key is not None and not (options.weights or is_file):
        raise Failure("--weights-key has no effect without --weights.")
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.insert(0, os.getcwd())
    untouched = torch.manual_seed(0).get_state()  # so that verify gets the random weights that convert got
    prefixed = re.fullmatch(rf"({'|'.join(_ZOOS)})[:/](.+)", name)
    factory: Any = None if prefixed and not is_file else _saved(name, options)
    is_saved = factory is not None
    is_from_a_zoo = not is_saved and (bool(prefixed) or ":" not in name)
    if is_from_a_zoo:
        zoos, bare = ([prefixed[1]], prefixed[2]) if prefixed else (list(_ZOOS), name)
        factory = _in_a_zoo(zoos, bare, options.pretrained)
    elif not is_saved:
        if options.pretrained:
            raise Failure("--pretrained is for a torchvision, timm or Hugging Face name. Give --weights.")
        factory = _imported(name)
    if options.weights:
        model = _with_weights(factory, options, {} if is_saved else arguments)
    elif is_saved:
        model = factory
    elif not isinstance(model := _made(factory, name, arguments), torch.nn.Module):
        return model
    elif is_from_a_zoo and not (options.pretrained or arguments.get("weights") or arguments.get("pretrained")):
        warn_caller(f"{name} has RANDOM WEIGHTS. Give --weights FILE, or --pretrained to download.")
    elif not is_from_a_zoo and not torch.equal(untouched, torch.get_rng_state()):
        warn_caller(f"{name} has RANDOM WEIGHTS, unless its own code loads some. Give --weights FILE.")
    with users_code(f"Moving {name} to {machine.device()}"):
        model.to(machine.device())
        return model if is_exported(model) else model.eval()  # a program keeps the mode that it was exported in


def _is_a_file(name: str) -> bool:
    """A bare word is a zoo's name, even beside an engine that was named after it."""
    return os.path.isfile(os.path.expanduser(name)) and ("." in name or os.sep in name)


def _saved(name: str, options: argparse.Namespace) -> torch.nn.Module | None:
    """The model in a file or from Hugging Face. None if `name` is of another kind."""
    path = Path(os.path.expanduser(name))
    if _is_a_file(name):
        if options.model_arg or options.pretrained:
            raise Failure(f"{name} is a whole model, so it takes no --model-arg or --pretrained.")
        return model_files.read(path, options)
    if os.path.isfile(path / "config.json"):
        return hugging_face.read(str(path), dict(options.model_arg), downloads=False)
    if re.match("https?://", name):
        raise Failure(f"{name} is an address. Give a model of Hugging Face as owner/name, or download the file.")
    is_like_a_file = name.lower().endswith(model_files.SUFFIXES)
    if name.startswith(hugging_face.PREFIX):
        name = name[len(hugging_face.PREFIX) :]
    elif not is_like_a_file and (":" in name or os.sep not in name):
        return None
    elif os.path.isdir(path):
        raise Failure(f"{name} is a folder with no config.json. Give a Hugging Face folder, or a model's file.")
    elif is_like_a_file or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise Failure(f"{name} does not exist.")
    return hugging_face.read(name, dict(options.model_arg), options.pretrained)


def _with_weights(factory: Any, options: argparse.Namespace, arguments: dict[str, Any]) -> torch.nn.Module:
    name, path = options.model, options.weights
    saved = weights.read(path, options.allow_pickle)
    # A class with no arguments says only what kind the model is. A factory or arguments also say how it is set up.
    whole = None if arguments else pickled.of_class(factory, saved, options.weights_key, path)
    if whole is not None and _needed(_parameters(factory)):
        return whole
    model = _made(factory, name, arguments)
    if not isinstance(model, torch.nn.Module):
        raise Failure(f"{name} gives a function, which has no place for --weights.")
    if whole is not None and pickled.first_difference(whole, model):
        return whole
    found = weight_sets.chosen(saved, options.weights_key, model.state_dict(keep_vars=True), path)
    if isinstance(found, torch.nn.Module):
        pickled.check_is_like(found := pickled.unwrapped(found), model, name, path)
    else:
        weights.check_recorded_arguments(saved, _parameters(factory), arguments, path)
    weights.load_into(model, found, path)
    return model


@contextlib.contextmanager
def users_code(action: str, and_ours: bool = False) -> Iterator[None]:
    """An error in the block is the user's to mend, so it shows their line and no traceback.

    If torch2trt runs there too, its own errors pass, unless they are about the arguments.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, Failure) or is_out_of_memory(error):
            raise
        if isinstance(error, SyntaxError) and error.filename:
            place, text = Location(error.filename, error.lineno or 0), error.msg
        else:
            place, text = _line_of(error), str(error)
        if and_ours and not (place.file or isinstance(error, (TypeError, ValueError)) or _is_in_a_call(error)):
            raise
        where = f" {place.with_source()}" if place.file else "."
        raise Failure(f"{action} failed{where}\n{type(error).__name__}: {text}") from error


def _is_in_a_call(error: BaseException) -> bool:
    """A model of torch's own classes has no line of the user's."""
    return any(frame.f_code is call_model.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def _line_of(error: BaseException) -> Location:
    """The innermost line outside Python's library and installed packages, and failing that outside torch."""
    ours, python = (str(Path(file).parent) + os.sep for file in (Path(__file__).parent, os.__file__))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_installed = re.search(r"(site|dist)-packages", frame.filename)
        if not (is_installed or frame.filename.startswith((ours, python, "<"))):
            return Location(frame.filename, frame.lineno or 0)
    place = Locator(None).of_error(error)
    return Location() if place.file.startswith((python, "<")) and "-packages" not in place.file else place


def _imported(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if is_file := source.endswith(".py"):
        if not (path := Path(source).expanduser().resolve()).is_file():
            raise Failure(f"{source} does not exist.")
        sys.path.insert(0, str(path.parent))
        source = path.stem
    if not source or source.startswith(".") or not attribute:
        raise Failure(f"{name} is not like package.module:name or file.py:name.")
    with users_code(f"Importing {source}"):
        try:
            found = importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise Failure(f"There is no module {error.name} in this folder or among the installed ones.") from error
    if is_file and Path(getattr(found, "__file__", "")).resolve() != path:
        raise Failure(f"Python already has another module named {source}. Rename {path.name}.")
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise Failure(f"{source} has no {attribute}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    return found


def _in_a_zoo(zoos: Sequence[str], name: str, pretrained: bool) -> Callable[..., Any]:
    known, absent = [], []
    for zoo in zoos:
        try:
            library = machine.imported(zoo, f"Looking up {name}")
        except Failure as failure:
            absent.append(str(failure))
            continue
        names = library.list_models() if zoo == "timm" else library.models.list_models()
        if zoo == "timm" and name.partition(".")[0] in names:  # a tag may follow
            return functools.partial(library.create_model, name, pretrained=pretrained)
        if name in names:
            builder: Callable[..., Any] = library.models.get_model_builder(name)
            return functools.partial(builder, weights="DEFAULT") if pretrained else builder
        known += names
    advice = "Name a model of your own as package.module:name or file.py:name, or one of Hugging Face as hf:name."
    advice = f"For the file of that name, write ./{name}." if os.path.isfile(name) else advice
    if not known:
        raise Failure(" ".join([*absent, advice]), Exit.UNAVAILABLE)
    raise Failure(
        " ".join([f"There is no model {name} in {' or '.join(zoos)}.{did_you_mean(name, known)}", *absent, advice])
    )


def _made(factory: Any, name: str, arguments: dict[str, Any]) -> Any:
    if not callable(factory):
        raise Failure(f"{name} is a {type(factory).__name__}, not a model, a class or a function.")
    if isinstance(factory, torch.nn.Module):
        if arguments:
            raise Failure(f"{name} is made already, so it takes no --model-arg.")
        return factory
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:  # a built-in function
        return factory
    needed = _needed(parameters)
    for key, value in arguments.items():
        if key in parameters and isinstance(parameters[key].default, bool) and isinstance(value, str):
            raise Failure(f"--model-arg {key} must be True or False. As a string, {value!r} may not mean what it says.")
    if needed and not arguments and not inspect.isclass(factory):
        warn_caller(
            f"{name} takes ({', '.join(needed)}), so it is taken for the model itself. "
            f"If it makes the model, give --model-arg {needed[0]}=VALUE."
        )
        return factory
    if absent := [key for key in needed if key not in arguments]:
        raise Failure(f"{name} needs {' '.join(f'--model-arg {key}=VALUE' for key in absent)}.")
    if "weights_backbone" in parameters and getattr(factory, "__module__", "").startswith("torchvision."):
        arguments = {"weights_backbone": None, **arguments}  # by default they are downloaded
    with users_code(f"Making {name}"):
        model = factory(**arguments)
    if not callable(model):
        raise Failure(f"{name} gave a {type(model).__name__}, not a model.")
    return model


def _parameters(factory: Any) -> Mapping[str, inspect.Parameter]:
    return {} if isinstance(factory, torch.nn.Module) else inspect.signature(factory).parameters


def _needed(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    return [
        key
        for key, each in parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
