"""Random elementwise functions, which run on NumPy's arrays and on symbols alike."""

import operator

import numpy as np

from blockmm.expressions.graph import Varies
from blockmm.expressions.operations import OPERATIONS
from blockmm.expressions.tracing import Recorder

UFUNCS = [each.numpy for each in OPERATIONS.values() if isinstance(each.numpy, np.ufunc)]
DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "uint64", "f2", "f4", "f8", "c8"]
_OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.gt, operator.eq]
_SCALARS = [0, 1, 2, 3, -1, 300, 0.5, -2.5, 1e4, True, np.float32(1.5), np.int16(7), np.float64(0.1)]


def random_values(chance, shape, dtype, specials=()):
    """Small numbers with many zeros and ties, and for floats a few of the `specials`."""
    generator = np.random.default_rng(chance.getrandbits(32))
    values = generator.integers(-3, 6, shape)
    if np.dtype(dtype).kind in "biu":
        return values.astype(dtype)
    values = np.where(generator.random(shape) < 0.5, values, generator.normal(0, 2, shape))
    for special in specials:
        values[generator.random(shape) < 0.03] = special
    return values.astype(dtype)


def random_function(chance, inputs, length, ufuncs=UFUNCS, dtypes=DTYPES):
    """A function of `inputs` arguments. Each step uses the last value, and perhaps any earlier one."""
    steps = []
    for known in range(inputs, inputs + length):
        ufunc, dtype = chance.choice(ufuncs), chance.choice(dtypes)
        function, count = chance.choice(
            [
                *[(ufunc, ufunc.nin)] * 3,
                *[(chance.choice(_OPERATORS), 2)] * 3,
                (lambda a, b, c: np.where(a > 1, b, c), 3),
                (lambda a, low: np.clip(a, low, 4), 2),
                (lambda a, dtype=dtype: a.astype(dtype), 1),
            ]
        )
        arguments = [operator.itemgetter(known - 1 if steps else 0)]
        for _ in range(count - 1):
            scalar = chance.choice(_SCALARS)
            is_scalar = chance.random() < 0.3 and not (count == 3 and scalar in (300, -1))
            arguments.append(
                (lambda _, s=scalar: s) if is_scalar else operator.itemgetter(chance.randrange(known))
            )
        if function in _OPERATORS:
            chance.shuffle(arguments)
        steps.append((function, arguments))

    def run(*values):
        values = list(values)
        for function, arguments in steps:
            values.append(function(*(argument(values) for argument in arguments)))
        return values[-1]

    return run


def recorded(function, *arrays):
    """The expression of a function of matrices, rows and columns, and those arrays by number."""
    recorder = Recorder()
    symbols = [
        recorder.input(number, array.dtype, Varies((array.shape[0] > 1) + 2 * (array.shape[1] > 1)))
        for number, array in enumerate(arrays)
    ]
    return recorder.call(function, symbols), dict(enumerate(arrays))
