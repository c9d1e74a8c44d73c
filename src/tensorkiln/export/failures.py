"""The messages that NAME_error gives: a failed run's, and each thread's last failed open."""

from __future__ import annotations

from tensorkiln import dtypes
from tensorkiln.backends.cpu.abi import Status
from tensorkiln.backends.cpu.image import Image
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.dtypes import BOOL, F64, I32, I64, U64, DType
from tensorkiln.errors import OpError
from tensorkiln.export.libc import BYTES, literally

MESSAGE_BYTES = 4096

_KEY_MAKER = "make_message_key"
_ONCE, _KEY, _HAS_KEY = _WORDS = range(3)


def write(message: k.Pointer, template: str, *values: k.Number | k.Pointer) -> None:
    k.format_text(message, MESSAGE_BYTES, template, *values)


def describe(status: k.Number, image: Image, records: k.Pointer, message: k.Pointer) -> None:
    """Writes what a status of the entry function means, as the command line would say it."""
    with k.when(status.eq(Status.OUT_OF_MEMORY)):
        write(message, "ResourceExhaustedError: the model's lists need more memory than there is")
    for number, (error, texts, origin, shown_dtypes) in enumerate(image.checks, 1):
        with k.when(status.eq(number)):
            shown = [_shown(records + 8 * i, dtype) for i, dtype in enumerate(shown_dtypes)]
            start = f"{error}: {OpError(texts[0], node=origin)}"
            rest = "".join(conversion + literally(text) for (conversion, _), text in zip(shown, texts[1:]))
            write(message, literally(start) + rest, *(value for _, value in shown))


def _shown(record: k.Pointer, dtype: DType) -> tuple[str, k.Number | k.Pointer]:
    value = storage.decode(record.cast(storage.memory_dtype(dtype))[0], dtype)
    if dtype == BOOL:
        return "%s", k.select(value, k.text("True"), k.text("False"))
    if dtype in dtypes.FLOATS:
        return f"%.{dtypes.finfo(dtype).precision + 1}g", k.convert(value, F64)
    return ("%ld", k.convert(value, I64)) if dtype in dtypes.SIGNED else ("%lu", k.convert(value, U64))


def _globals() -> k.Pointer:
    return k.global_words("message_key", len(_WORDS))


def key_maker() -> k.Function:
    # A pthread key, because a thread-local variable in a shared library would need a symbol of the dynamic linker.
    with k.function(_KEY_MAKER, []) as function:
        failed = k.call("pthread_key_create", _globals() + _KEY, k.function_address("free"), returns=I32)
        _globals()[_HAS_KEY] = k.convert(failed.eq(0), I64)
    return function


def _key() -> tuple[k.Number, k.Number]:
    """Gives the key, and whether there is one."""
    k.call("pthread_once", _globals() + _ONCE, k.function_address(_KEY_MAKER))
    return (_globals() + _KEY).cast(I32)[0], _globals()[_HAS_KEY].ne(0)


def remember_failed_open(message: k.Pointer) -> None:
    key, exists = _key()
    with k.when(exists):
        k.call("free", k.call("pthread_getspecific", key, returns=BYTES))
        k.call("pthread_setspecific", key, k.call("strdup", message, returns=BYTES))


def last_failed_open() -> k.Pointer:
    (key, exists), message = _key(), k.Variable(k.null())
    with k.when(exists):
        message.value = k.call("pthread_getspecific", key, returns=BYTES)
    return k.select(message.value.is_null(), k.text(""), message.value)
