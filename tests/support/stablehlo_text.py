"""Makes StableHLO modules from a short text, with TensorFlow's serialiser.

A body takes `%a`, `%b` and so on, and ends with a `return`. `f32[2,?]` stands for `tensor<2x?xf32>`, and `s.add` for
`stablehlo.add`. Further functions may follow a line of `---`.
"""

import re

import numpy as np

from support.differential import tensorflow
from tensorkiln import dtypes

DTYPES = {
    "i1": dtypes.BOOL,
    **{f"i{8 * x.itemsize}": x for x in dtypes.SIGNED},
    **{f"ui{8 * x.itemsize}": x for x in dtypes.UNSIGNED},
    **{"bf16": dtypes.BF16, "f16": dtypes.F16, "f32": dtypes.F32, "f64": dtypes.F64},
    **{"c64": dtypes.C64, "c128": dtypes.C128},
}
_TENSOR = re.compile(rf"\b({'|'.join(DTYPES)})\[([0-9?,]*)\]")
_ELEMENTS = {"c64": "complex<f32>", "c128": "complex<f64>"}


def type_of(x):
    (name,) = (name for name, dtype in DTYPES.items() if dtype == x.dtype)
    return f"{name}[{','.join(map(str, x.shape))}]"


def _expanded(match):
    return f"tensor<{'x'.join([*filter(None, match[2].split(',')), _ELEMENTS.get(match[1], match[1])])}>"


def _result_types(body):
    return body.partition("---")[0].rpartition("return")[2].partition(":")[2]


def serialized(body, types, version=None):
    """The portable artifact of a `main` that takes these types."""
    tensorflow()
    from tensorflow.compiler.mlir.stablehlo import stablehlo

    main, _, others = body.partition("---")
    arguments = ", ".join(f"%{name}: {type}" for name, type in zip("abcdefgh", types))
    text = f"""module attributes {{jax.uses_shape_polymorphism = true}} {{
        func.func @main({arguments}) -> ({_result_types(body)}) {{ {main} }}
        {others}
    }}"""
    text = re.sub(r"\bs\.(?=[a-z])", "stablehlo.", _TENSOR.sub(_expanded, text))
    return stablehlo.serialize_portable_artifact_str(text, version or stablehlo.get_current_version())


def call_module(body, inputs, types=None, *, stored_as=None, module=None, version=9, platforms=("CPU",), **attrs):
    """Adds the module to the default graph. By default it takes the types of the placeholders `inputs`."""
    tf = tensorflow()
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops

    stand_ins = (np.empty([size or 0 for size in x.shape], x.dtype.as_numpy_dtype) for x in inputs)
    module = module or serialized(body, types or list(map(type_of, stand_ins)), stored_as)
    results = [tf.as_dtype(DTYPES[name]) for name, _ in _TENSOR.findall(_result_types(body))]
    shapes = [None] * len(results)
    return gen_xla_ops.xla_call_module(inputs, version, module, shapes, results, platforms=platforms, **attrs)


def reducer(op, type="f32[]"):
    """A region that applies an op to two scalars."""
    return f"{{ ^bb0(%x: {type}, %y: {type}): %z = s.{op} %x, %y : {type}  s.return %z : {type} }}"


# A little of everything that the format has, in ops that its first version has.
SAMPLE_TYPES = ["f32[?,4]"]
SAMPLE = f"""
    %w = s.constant dense<{np.arange(80.0).reshape(4, 20).tolist()}> : f32[4,20]
    %mask = s.constant dense<[true, false, false, true, true, false, true, true, false, true]> : i1[10]
    %rows = s.constant dense<[[2], [0]]> : i32[2,1]
    %zero = s.constant dense<0.0> : f32[]
    %one = s.constant dense<1> : i32[]
    %n = s.get_dimension_size %a, dim = 0 : (f32[?,4]) -> i32[]
    %ok = s.compare GE, %n, %one : (i32[], i32[]) -> i1[]
    s.custom_call @shape_assertion(%ok, %n) {{error_message = "n is {{0}}", has_side_effect = true}}
        : (i1[], i32[]) -> ()
    %p = s.dot_general %a, %w, contracting_dims = [1] x [0] : (f32[?,4], f32[4,20]) -> f32[?,20]
    %g = "s.gather"(%p, %rows) {{slice_sizes = array<i64: 1, 10>, dimension_numbers = #s.gather<offset_dims = [1],
        collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}} : (f32[?,20], i32[2,1]) -> f32[2,10]
    %u = "s.scatter"(%p, %rows, %g) ({reducer("add")}) {{scatter_dimension_numbers = #s.scatter<
        update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>
        }} : (f32[?,20], i32[2,1], f32[2,10]) -> f32[?,20]
    %t = "s.reduce"(%u, %zero) ({reducer("add")}) {{dimensions = array<i64: 0>}} : (f32[?,20], f32[]) -> f32[20]
    %v = s.slice %t [0:20:2] : (f32[20]) -> f32[10]
    %l:2 = s.while(%i = %one, %state = %v) : i32[], f32[10] cond {{
        %more = s.compare LT, %i, %n : (i32[], i32[]) -> i1[]
        s.return %more : i1[]
    }} do {{
        %next = s.add %i, %one : i32[]
        %changed = func.call @step(%state, %mask) : (f32[10], i1[10]) -> f32[10]
        s.return %next, %changed : i32[], f32[10]
    }}
    return %l#1 : f32[10]
    ---
    func.func private @step(%x: f32[10], %m: i1[10]) -> f32[10] {{
        %y = s.tanh %x : f32[10]
        %z = s.select %m, %x, %y : i1[10], f32[10]
        return %z : f32[10]
    }}
"""
