"""The flags: each is a field of `Flags`, read once from the environment and the command line."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field, fields, replace
from pathlib import Path
from typing import Any

from tensorkiln.errors import InvalidArgumentError, NotFoundError, OpError, nearest
from tensorkiln.support.locks import Lock
from tensorkiln.support.records import dataclass

# Not shlex's own comments, which may start inside a word, and so would cut a path such as c#/dumps short.
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")


def _one_of(choices: dict[str, Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise ValueError(f"it must be one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with suppress(ValueError):
            if int(text) >= lowest:
                return int(text)
        raise ValueError(f"it must be an integer of at least {lowest}")

    return parse


def _auto_jit(text: str) -> int:
    return 1 if text == "fusible" else _at_least(-1)(text)


def _folder(text: str) -> Path | None:
    if "\0" in text:
        raise ValueError("it must be a path")
    return Path(text) if text else None


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _flag(default: Any, parse: Callable[[str], Any], form: str, help: str) -> Any:
    return field(default=default, metadata={"parse": parse, "form": form, "help": help})


@dataclass(frozen=True)
class Flags:
    tf_enable_prng_ops_gpu: bool = _flag(
        True,
        _one_of({"true": True, "false": False, "1": True, "0": False}),
        "true|false",
        "Whether a GPU runs RandomStandardNormal, RandomUniform, RandomUniformInt and TruncatedNormal.",
    )
    rng_algorithm: str = _flag(
        "philox",
        _one_of({"philox": "philox", "threefry": "threefry"}),
        "philox|threefry",
        "The generator that an op's default algorithm stands for.",
    )
    tf_xla_auto_jit: int = _flag(0, _auto_jit, "N", "-1 turns clustering off.")
    tf_xla_min_cluster_size: int = _flag(2, _at_least(0), "N", "The fewest ops in a cluster.")
    tf_xla_max_cluster_size: int = _flag(2**31 - 1, _at_least(1), "N", "The most ops in a cluster.")
    xla_dump_to: Path | None = _flag(
        None, _folder, "DIR", "Writes the HLO after each pass, the schedule, LLVM IR and assembly there."
    )
    xla_disable_hlo_passes: tuple[str, ...] = _flag((), _names, "A,B", "Skips these passes, unless they are required.")


DEFINITIONS = {flag.name: flag for flag in fields(Flags)}

_lock = Lock()
_current: Flags | None = None


def current() -> Flags:
    """The flags of this process. Raises an OpError, each time, if the environment holds a bad one."""
    global _current
    if _current is None:
        with _lock:
            _current = _current or from_environment()
    return _current


@contextmanager
def overridden(flags: Flags) -> Iterator[None]:
    """Puts `flags` in force, for all threads."""
    global _current
    before, _current = _current, flags
    try:
        yield
    finally:
        _current = before


def from_environment() -> Flags:
    flags = Flags()
    # These belong to TensorFlow and XLA, so whatever is not ours in them is no mistake.
    for variable in ("XLA_FLAGS", "TF_XLA_FLAGS"):
        with suppress(OpError):
            for word in _words(variable):
                with suppress(OpError):
                    flags = parse([word], variable, flags)
    return parse(_words("TENSORKILN_FLAGS"), "TENSORKILN_FLAGS", flags)


def _words(variable: str) -> list[str]:
    """Splits an environment variable that holds flags or the path of a file of them."""
    text = os.environ.get(variable, "").strip()
    is_file = bool(text) and not text.lstrip("'\"").startswith("-")
    try:
        return shlex.split(_COMMENT.sub(r"\1", Path(text).read_text("utf-8-sig")) if is_file else text)
    except OSError as error:
        raise NotFoundError(
            f"{variable} is {text!r}, which is neither flags nor a readable file of them ({error.strerror})",
            hint=_suggestion(text),
        ) from None
    except ValueError as error:
        raise InvalidArgumentError(f"cannot read the flags of {variable}={text!r}: {error}") from None


def _suggestion(word: str) -> str:
    return nearest("--" + word.partition("=")[0].lstrip("-"), [f"--{name}" for name in DEFINITIONS])


def parse(words: Sequence[str], source: str, flags: Flags) -> Flags:
    """`flags`, changed as `words` say. `source` tells in an error where they came from."""
    for word in words:
        name, has_value, text = word.removeprefix("--").partition("=")
        if not word.startswith("--") or name not in DEFINITIONS:
            raise InvalidArgumentError(f"unknown flag {word!r} in {source}", hint=_suggestion(word))
        flag = DEFINITIONS[name]
        if not has_value and not isinstance(flag.default, bool):
            hint = f"write --{name}={flag.metadata['form']}"
            raise InvalidArgumentError(f"the flag {word!r} in {source} needs a value", hint=hint)
        try:
            flags = replace(flags, **{name: flag.metadata["parse"](text if has_value else "true")})
        except ValueError as error:
            raise InvalidArgumentError(f"bad value in {word!r} in {source}: {error}") from None
    return flags
