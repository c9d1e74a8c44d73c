"""Defines `load`, and the model that it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from tensorkiln import flags
from tensorkiln.frontends.source import NamedTensor
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.model import state
from tensorkiln.model.arguments import PathLike, checked_count, checked_option, checked_path, parse_tags, wrong_type
from tensorkiln.model.loading import LoadedModel, LoadOptions, checked_cache, checked_folders
from tensorkiln.model.requests import Fetched, PreparedRequest, only_op_errors
from tensorkiln.model.signatures import Signature, Signatures
from tensorkiln.model.variables import Variables
from tensorkiln.support.locks import cached_property

if TYPE_CHECKING:
    from tensorkiln.model.functions import Function

Key = TypeVar("Key")

_NO_FEEDS: dict[str, object] = {}


class Model:
    """A loaded model and its state. Several threads may use it at once."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.signatures: Mapping[str, Signature] = Signatures(loaded)
        self.variables = Variables(loaded)
        self._loaded = loaded
        self._cache, self._shortcuts = loaded.cache, loaded.shortcuts

    @cached_property
    def functions(self) -> Mapping[str, Function]:
        """The `tf.function`s of a TF2 SavedModel, by their attribute paths."""
        from tensorkiln.model.functions import Functions  # Most processes call only signatures.

        return Functions(self._loaded)

    def __call__(self, /, *args: object, **kwargs: object) -> Fetched:
        """Calls a SavedModel's `__call__`, or a Keras model, with the arguments that TensorFlow or Keras would take."""
        if "__call__" in self.functions:
            return self.functions["__call__"].run(args, kwargs)
        call = self._loaded.source.model_call(args, kwargs)
        return call.result(self.signatures[call.signature](call.inputs))

    @overload
    def run(self, fetches: str, feeds: Mapping[str, object] | None = None, timeout: float | None = None) -> Fetched: ...
    @overload
    def run(
        self, fetches: Mapping[Key, str], feeds: Mapping[str, object] | None = None, timeout: float | None = None
    ) -> dict[Key, Fetched]: ...
    @overload
    def run(
        self, fetches: Sequence[str], feeds: Mapping[str, object] | None = None, timeout: float | None = None
    ) -> list[Fetched]: ...

    def run(self, fetches: Any, feeds: Mapping[str, object] | None = None, timeout: float | None = None) -> Fetched:
        """Runs the graph as TensorFlow's Session.run does: "y:0" gives a value, and "y" runs that op and gives None.

        `fetches` is a name, or a list or dict of names, and the result has the same form.
        """
        if type(fetches) is not list:
            if isinstance(fetches, str):
                return self.run([fetches], feeds, timeout)[0]
            if isinstance(fetches, Mapping):
                return dict(zip(fetches, self.run(list(fetches.values()), feeds, timeout)))
            fetches = list(fetches) if isinstance(fetches, Iterable) else [fetches]
        if type(feeds) is not dict:
            feeds = _NO_FEEDS if feeds is None else checked_option("feeds", feeds, Mapping, "a mapping of names")
        owner = tuple(fetches)
        try:
            shortcut = self._shortcuts.get(owner) if timeout is None else None
            if shortcut and (results := shortcut(feeds)):
                return results
            request = self._cache.get((owner, *feeds))
        except TypeError:  # a fetch is no name, which `_prepare` will say
            request = None
        request = request or self._prepare(fetches, feeds)
        results = request(feeds, timeout)
        self._loaded.note_long_call(owner, request, feeds, None)
        return results

    def _prepare(self, fetches: list[str], feeds: Mapping[str, object]) -> PreparedRequest:
        for name in (*fetches, *feeds):
            checked_option("a fetch or a feed's key", name, str, "the name of a tensor or an op")
        fed = {name: NamedTensor(name, TensorSpec(None, None)) for name in feeds}
        return self._loaded.add(tuple(fetches), fed, tuple(fetches))

    def save_checkpoint(self, prefix: PathLike) -> None:
        """Writes PREFIX.index and PREFIX.data-00000-of-00001, and makes them the latest checkpoint of their folder."""
        path = checked_path("prefix", prefix)
        with only_op_errors():
            state.save(self._loaded, self.variables, path)

    def close(self) -> None:
        """Frees the model's code and memory. Any later use raises FailedPreconditionError."""
        self._loaded.close()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles the path and the options. Raises if the state has changed; unpickling raises if the files have."""
        return Model, (self._loaded,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def internals(model: Model) -> LoadedModel:
    """Gives the packages above `model` its source and session. It is their only way behind the public interface."""
    return model._loaded


def load(
    path: PathLike,
    *,
    tags: str | Iterable[str] | None = None,
    checkpoint: PathLike | None = None,
    engine: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    memory_limit: int | None = None,
    custom_ops: Mapping[str, Callable[..., object]] | None = None,
    cache: PathLike | None = None,
    folders: Iterable[PathLike] = (),
) -> Model:
    """Loads a SavedModel folder, a GraphDef, a .meta file or a Keras file. Nothing is compiled until it is run.

    Args:
        tags: which MetaGraph of a SavedModel. By default the only one, or else "serve".
        checkpoint: the variables' values, as a prefix, a folder or a file of Keras weights. By default the model's own.
        engine: "auto", "compiled" (one native program, or an error) or "dataflow" (node by node).
        device: "cpu", "cuda", "cuda:N", "opencl" or "opencl:N".
        threads: by default, as many as the CPUs that this process may use.
        memory_limit: the bytes that one request may allocate.
        custom_ops: a function `f(*arrays, **attributes) -> tuple of arrays` for each op type of your own.
        cache: a folder of compiled programs, which is trusted as code is. It may be read-only.
        folders: where the model's ops may read and write files. Otherwise they only read the model's own.
    """
    flags.current()
    threads, memory_limit = checked_count("threads", threads), checked_count("memory_limit", memory_limit)
    custom_ops = dict(checked_option("custom_ops", custom_ops or {}, Mapping, "a mapping from op types to functions"))
    for name, function in custom_ops.items():
        if not callable(function):
            raise wrong_type(f"the custom op {name!r}", function, "a function")
    prefix = None if checkpoint is None else checked_path("checkpoint", checkpoint)
    options = LoadOptions(
        checked_path("path", path),
        parse_tags(tags),
        prefix,
        engine,
        device,
        threads,
        memory_limit,
        custom_ops,
        checked_cache(cache),
        checked_folders(folders),
    )
    return Model(LoadedModel(options))
