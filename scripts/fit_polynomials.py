"""Fits the approximations of `tensorkiln.codegen.math` and rewrites its coefficients.py.

Run it as `python scripts/fit_polynomials.py`. It needs mpmath, and prints the largest relative error of each fit.
"""

from __future__ import annotations

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

mp.dps = 80
OUTPUT = Path(__file__).parents[1] / "src/tensorkiln/codegen/math/coefficients.py"
FLOATS = {"F32": np.float32, "F64": np.float64}
Curve = Callable[[mpf], mpf]


class Size(NamedTuple):
    """The interval of a fit, and how many coefficients its numerator and denominator have."""

    low: float
    high: float
    numerator: int
    denominator: int = 0


class Fit(NamedTuple):
    """Asks that (head(x) + factor(x) P(v)) / (1 + v Q(v)) be near function(x), where v = x**power."""

    name: str
    formula: str
    function: Curve
    head: Curve
    factor: Curve
    power: int
    sizes: dict[str, Size]


def log_ratio(s):
    return 2 * mp.atanh(s)


def scaled_erfc(x):
    return mp.erfc(x) * mp.exp(x * x)


HALF_LN2, QUARTER_PI, LOG_RATIO = 0.3467, 0.7865, 0.1716
# fmt: off
FITS = [
    Fit("EXP", "exp(x) = 1 + x P(x)", mp.exp, lambda x: 1, lambda x: x, 1,
        {"F32": Size(-HALF_LN2, HALF_LN2, 5), "F64": Size(-HALF_LN2, HALF_LN2, 11)}),
    Fit("EXPM1", "exp(x) - 1 = x + x^2 P(x)", mp.expm1, lambda x: x, lambda x: x**2, 1,
        {"F32": Size(-HALF_LN2, HALF_LN2, 5), "F64": Size(-HALF_LN2, HALF_LN2, 11)}),
    Fit("LOG1P", "log(1 + x) = x + x^2 P(x)", mp.log1p, lambda x: x, lambda x: x**2, 1,
        {"F32": Size(-0.2929, 0.4143, 8)}),
    Fit("LOG_RATIO", "log((1 + x) / (1 - x)) = 2 x + x^3 P(x^2)", log_ratio, lambda x: 2 * x, lambda x: x**3, 2,
        {"F64": Size(0, LOG_RATIO, 7)}),
    Fit("LOG_RATIO_TAIL", "log((1 + x) / (1 - x)) = 2 x + 2/3 x^3 + x^5 P(x^2)", log_ratio,
        lambda x: 2 * x + 2 * x**3 / 3, lambda x: x**5, 2, {"F64": Size(0, LOG_RATIO, 8)}),
    Fit("TANH", "tanh(x) = (x + x^3 P(x^2)) / (1 + x^2 Q(x^2))", mp.tanh, lambda x: x, lambda x: x**3, 2,
        {"F32": Size(0, 8.3, 4, 4)}),
    Fit("ERF", "erf(x) = x P(x^2) / (1 + x^2 Q(x^2))", mp.erf, lambda x: 0, lambda x: x, 2,
        {"F32": Size(0, 3.8, 6, 5)}),
    Fit("ERF_NEAR_ZERO", "erf(x) = x P(x^2)", mp.erf, lambda x: 0, lambda x: x, 2,
        {"F64": Size(0, 1, 12)}),
    Fit("ERFC", "erfc(x) exp(x^2) = (1 + x P(x)) / (1 + x Q(x))", scaled_erfc, lambda x: 1, lambda x: x, 1,
        {"F32": Size(0, 9.3, 4, 5), "F64": Size(0, 26.6, 9, 10)}),
    Fit("SIN", "sin(x) = x + x^3 P(x^2)", mp.sin, lambda x: x, lambda x: x**3, 2,
        {"F32": Size(0, QUARTER_PI, 3), "F64": Size(0, QUARTER_PI, 6)}),
    Fit("COS", "cos(x) = 1 + x^2 P(x^2)", mp.cos, lambda x: 1, lambda x: x**2, 2,
        {"F32": Size(0, QUARTER_PI, 3), "F64": Size(0, QUARTER_PI, 7)}),
    Fit("ATAN", "atan(x) = x + x^3 P(x^2)", mp.atan, lambda x: x, lambda x: x**3, 2,
        {"F32": Size(0, 1, 8), "F64": Size(0, 1, 20)}),
]
# fmt: on


def least_squares(columns, wanted, weights):
    weighted = [[weight * entry for weight, entry in zip(weights, column)] for column in columns]
    gram = mp.matrix([[mp.fdot(row, column) for column in columns] for row in weighted])
    return list(mp.lu_solve(gram, [mp.fdot(row, wanted) for row in weighted]))


def minimax(fit: Fit, size: Size, rounding: type) -> tuple[list[float], float]:
    """Lawson's reweighted least squares, on the relative error with the denominator multiplied out.

    Coefficients are rounded one at a time, lowest power first, so that the others can make up for the rounding.
    """
    count = size.numerator + size.denominator
    angles = [mp.pi * (i + 0.5) / (12 * count) for i in range(12 * count)]
    xs = [size.low + (size.high - size.low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    ys, vs = [fit.function(x) for x in xs], [x**fit.power for x in xs]
    columns = [[fit.factor(x) * v**i / y for x, v, y in zip(xs, vs, ys)] for i in range(size.numerator)]
    columns += [[-(v ** (i + 1)) for v in vs] for i in range(size.denominator)]
    wanted = [1 - fit.head(x) / y for x, y in zip(xs, ys)]
    free = sorted(range(count), key=lambda i: i if i < size.numerator else i - size.numerator)

    solution, emphasis, denominators = [mpf(0)] * count, [mpf(1)] * len(xs), [mpf(1)] * len(xs)
    remaining = wanted
    for step in range(20 + count):
        weights = [weight / q**2 for weight, q in zip(emphasis, denominators)]
        for i, value in zip(free, least_squares([columns[i] for i in free], remaining, weights)):
            solution[i] = value
        if step >= 20:
            i = free.pop(0)
            solution[i] = mpf(float(rounding(solution[i])))
            remaining = [rest - solution[i] * entry for rest, entry in zip(remaining, columns[i])]
        denominators = [1 + v * mp.polyval(solution[size.numerator :][::-1], v) for v in vs]
        errors = [abs((mp.fdot(row, solution) - y) / q) for row, y, q in zip(zip(*columns), wanted, denominators)]
        if step >= 4:  # by when the denominator has settled
            worst = max(errors)
            emphasis = [weight * (error / worst + 0.01) for weight, error in zip(emphasis, errors)]
    return [float(value) for value in solution], float(max(errors))


def main() -> None:
    lines = [
        '"""Written by scripts/fit_polynomials.py. Coefficients go from the lowest power up."""\n',
        "from tensorkiln.dtypes import F32, F64",
    ]
    for fit in FITS:
        numerators, denominators = [], []
        for name, size in fit.sizes.items():
            solution, error = minimax(fit, size, FLOATS[name])
            print(f"{fit.name} {name}: {error:.2g}")
            texts = [str(FLOATS[name](value)) for value in solution]
            numerators.append(f"{name}: ({', '.join(texts[: size.numerator])})")
            if size.denominator:
                denominators.append(f"{name}: ({', '.join(texts[size.numerator :])})")
        lines.append(f"\n# {fit.formula}\n{fit.name} = {{{', '.join(numerators)}}}")
        if denominators:
            lines.append(f"{fit.name}_DENOMINATOR = {{{', '.join(denominators)}}}")
    with mp.workprec(1400):
        digits = f"{int(mp.ldexp(2 / mp.pi, 1280)):x}"
    rows = "\n".join(f'"{digits[at : at + 80]}"' for at in range(0, len(digits), 80))
    lines.append(f"\n# The hexadecimal digits of 2 / pi after the point.\nTWO_OVER_PI = (\n{rows}\n)")
    lines.append(f'LN2 = "{mp.nstr(mp.ln2, 60)}"\nHALF_PI = "{mp.nstr(mp.pi / 2, 60)}"')
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run(["ruff", "format", OUTPUT], check=True)


if __name__ == "__main__":
    main()
