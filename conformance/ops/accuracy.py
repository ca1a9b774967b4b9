"""How far from the exact result a correct kernel may be. Each op's row names one of these."""

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True, eq=False)
class Accuracy:
    """The errors that a class of kernels makes. `oracles/reference` turns them into bounds."""

    rounds: bool = True
    ulps: int = 16  # In float32 or float64. OpenCL allows no math function more.
    is_nearest: bool = False  # A 16-bit result is rounded once, from float32. Else it is off too.
    is_conditioned: bool = True  # It may give the result of slightly different operands.
    adds_up: bool = False  # Its error grows with the number of terms.
    is_atomic: bool = False  # Each partial sum may be rounded to the result's dtype.
    is_normwise: bool = False  # Small elements may be as far off as large ones.
    mixes_operand: bool = False  # It may act as if small operands were as far off as large ones.
    keeps_sign_of_zero: bool = False
    takes_any_values: bool = True  # What NaN, infinity and zero give is settled.


MOVES = Accuracy(rounds=False, keeps_sign_of_zero=True)
SELECTS = Accuracy(rounds=False)
ROUNDED = Accuracy(ulps=0, is_nearest=True, is_conditioned=False, keeps_sign_of_zero=True)
DIVIDES = Accuracy(ulps=3, is_nearest=True, is_conditioned=False, keeps_sign_of_zero=True)
ELEMENTARY = Accuracy(is_conditioned=False)
FORMULA = Accuracy()
COUNTS = Accuracy(rounds=False, takes_any_values=False)
SERIES = Accuracy(takes_any_values=False)
SUM = Accuracy(adds_up=True)
ATOMIC = Accuracy(adds_up=True, is_atomic=True)
ALGORITHM = Accuracy(adds_up=True, is_normwise=True, takes_any_values=False)
# Reflections and rotations spread each error over the whole matrix. LAPACK promises no better.
ORTHOGONAL = Accuracy(adds_up=True, is_normwise=True, mixes_operand=True, takes_any_values=False)
ATOMIC_ALGORITHM = Accuracy(adds_up=True, is_atomic=True, is_normwise=True, takes_any_values=False)


class Cancellation(Enum):
    """How an op's usual formula subtracts nearly equal terms, so that small results err more."""

    NONE = auto()
    FROM_ONE = auto()  # It takes something from 1, as exp(x) - 1 does.
    GATE = auto()  # The same, and then it multiplies by x, as gelu does.
    GRADIENT = auto()  # The gradient of such an op, which PyTorch makes of ops that each round.
    MEAN = auto()  # It takes the mean off, and returns its result, the mean and 1 / deviation.
    MEAN_GRADIENT = auto()  # The gradient of such an op, which takes a mean off too.
    PRODUCTS = auto()  # It takes differences of products of its first two operands.
    SQUARES = auto()  # It finds a squared distance as |x|² + |y|² - 2 x·y, and takes the root.
    COORDINATES = auto()  # It takes the whole part off a pixel's coordinate, to leave a weight.
