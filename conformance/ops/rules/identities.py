"""Checks the identities that define results which are not unique, such as a matrix's factors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from conformance.program.helpers import assert_points_to, demand, same_values

Given = Mapping[str, Any]

# LAPACK's own tests accept a residual of 30 n ulp for a matrix of order n. A small matrix gets the
# room of order 16, since iterative methods stop at a tolerance that does not shrink with it.
_ULPS, _LEAST_ORDER = 30, 16
_EIGENVALUES_TRIED = 8  # Each costs a decomposition.


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _norm(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.matrix_norm(_wide(matrices))
    return norms


def _is_small(residual: Tensor, size: Tensor | float, matrix: Tensor) -> Tensor:
    """Tells for each matrix of a batch whether rounding explains its residual.

    PyTorch promises nothing for one that is not finite.
    """
    limits = torch.finfo(matrix.dtype)
    room = _ULPS * max(*matrix.shape[-2:], _LEAST_ORDER) * (limits.eps * size + limits.tiny)
    return (_norm(residual) <= room) | ~_norm(matrix).isfinite()


def _demand_product(product: Tensor, matrix: Tensor, what: str) -> None:
    is_right = product.shape == matrix.shape and _is_small(product - matrix, _norm(matrix), matrix)
    demand(is_right, f"{what} is not the input")


def _demand_orthonormal(columns: Tensor, matrix: Tensor, what: str) -> None:
    count = columns.shape[-1]
    residual = columns.mH @ columns - torch.eye(count)
    demand(_is_small(residual, math.sqrt(count), matrix), f"{what} is not orthonormal")


def _whole(triangle: Tensor, *, is_upper: bool = False, is_hermitian: bool = True) -> Tensor:
    """Makes the matrix that one of its triangles stands for."""
    lower = (triangle.mH if is_upper else triangle).tril(-1)
    diagonal = triangle.diagonal(0, -2, -1)
    diagonal = diagonal.real if is_hermitian else diagonal
    return lower + (lower.mH if is_hermitian else lower.mT) + diagonal.diag_embed()


def qr(results: list[Tensor], given: Given) -> None:
    matrix, (q, r) = given["A"], map(_wide, results)
    demand(r.tril(-1).nan_to_num() == 0, "R is not triangular")
    if given.get("mode") == "r":
        residual = r.mH @ r - _wide(matrix).mH @ _wide(matrix)
        demand(_is_small(residual, _norm(matrix) ** 2, matrix), "R^H R is not A^H A")
    else:
        _demand_product(q @ r, matrix, "Q R")
        _demand_orthonormal(q, matrix, "Q")


def reflections(results: list[Tensor], given: Given) -> None:
    packed, scales = map(_wide, results)
    rank = min(packed.shape[-2:])
    q = torch.linalg.householder_product(packed[..., :rank], scales)
    qr([q, packed[..., :rank, :].triu()], {"A": given["self"]})


def svd(results: list[Tensor], given: Given) -> None:
    matrix, (u, s, vh) = given["A"], map(_wide, results)
    if given.get("compute_uv", True):
        rank = s.shape[-1]
        _demand_product(u[..., :rank] * s.unsqueeze(-2) @ vh[..., :rank, :], matrix, "U S Vh")
        _demand_orthonormal(u, matrix, "U")
        _demand_orthonormal(vh.mH, matrix, "Vh")


def hermitian_eigenvectors(results: list[Tensor], given: Given) -> None:
    if given.get("compute_v", True):
        matrix = _whole(given["A"], is_upper=given.get("UPLO", "L").upper() == "U")
        values, vectors = map(_wide, results)
        _demand_product(vectors * values.unsqueeze(-2) @ vectors.mH, matrix, "V diag(L) V^H")
        _demand_orthonormal(vectors, matrix, "V")


def eigenvalues(results: list[Tensor], given: Given) -> None:
    matrix, values = given["self"], results[0].to(torch.complex128)
    wide = matrix.to(torch.complex128).nan_to_num(0, 0, 0)
    size, order = _norm(matrix), matrix.shape[-1]
    for power in (1, 2, 3):  # These sums tell a value that is missing, or is given twice.
        trace = wide.matrix_power(power).diagonal(0, -2, -1).sum(-1)
        residual = ((values**power).sum(-1) - trace)[..., None, None]
        demand(_is_small(residual, power * size**power, matrix), "the eigenvalues do not add up")
    for value in values.nan_to_num(0, 0, 0).unbind(-1)[:_EIGENVALUES_TRIED]:
        shifted = wide - value[..., None, None] * torch.eye(order)
        least = torch.linalg.svdvals(shifted)[..., -1:, None]
        demand(_is_small(least, size, matrix), "a value is no eigenvalue")
    if len(results) > 1:
        vectors = results[1].to(torch.complex128)
        residual = wide @ vectors - vectors * values.unsqueeze(-2)
        demand(_is_small(residual, size * math.sqrt(order), matrix), "A V is not V diag(L)")
        lengths = torch.linalg.vector_norm(vectors, dim=-2, keepdim=True)
        demand(_is_small(lengths - 1, math.sqrt(order), matrix), "an eigenvector's length is not 1")


def _multiplies_to(factors: list[Tensor], matrix: Tensor) -> Tensor:
    """The error of an elimination grows with its factors, which may be larger than the matrix."""
    permutation, lower, upper = map(_wide, factors)
    product = permutation @ lower @ upper if permutation.numel() else lower @ upper
    size = _norm(lower.abs() @ upper.abs())
    return _is_small(product - matrix, size, matrix) & (size.isfinite() | ~_norm(matrix).isfinite())


def lu(results: list[Tensor], given: Given) -> None:
    permutation, lower, upper = results
    is_triangular = not (lower.triu(1).nan_to_num().any() or upper.tril(-1).nan_to_num().any())
    demand(is_triangular and lower.diagonal(0, -2, -1) == 1, "L or U does not have its form")
    if given.get("pivot", True):
        is_one = permutation == 1
        are_single = (is_one.sum(-1) == 1).all() and (is_one.sum(-2) == 1).all()
        demand(are_single and is_one | (permutation == 0), "P is no permutation")
    demand(_multiplies_to(results, given["A"]), "P L U is not the input")


def packed_lu(results: list[Tensor], given: Given) -> None:
    factors = torch.lu_unpack(results[0], results[1])
    demand(_multiplies_to(list(factors), given["A"]), "P L U is not the input")
    is_singular = (results[0].diagonal(0, -2, -1) == 0).any(-1)
    demand(is_singular | (results[2] == 0) | ~_norm(given["A"]).isfinite(), "`info` is not 0")


def saved_lu(results: list[Tensor], given: Given) -> None:
    """A determinant or a solution keeps the factors of its matrix, or those of its transpose."""
    at = 2 if len(results) == 4 and "B" not in given else 1
    matrix = given["A"]
    if results[at].numel():
        factors = list(torch.lu_unpack(results[at], results[at + 1]))
        is_right = _multiplies_to(factors, matrix) | _multiplies_to(factors, matrix.mT)
        demand(is_right, "the saved factors do not multiply to the input")


def ldl(results: list[Tensor], given: Given) -> None:
    is_hermitian = given.get("hermitian", False)
    matrix, (packed, pivots, info) = _whole(given["self"], is_hermitian=is_hermitian), results
    order = matrix.shape[-1]
    demand((pivots.abs() >= 1) & (pivots.abs() <= order), "a pivot is out of range")
    wanted = _wide(torch.eye(order, dtype=matrix.dtype)).expand(matrix.shape)
    inverse = torch.linalg.ldl_solve(_wide(packed), pivots, wanted, hermitian=is_hermitian)
    is_right = _is_small(_wide(matrix) @ inverse - wanted, _norm(matrix) * _norm(inverse), matrix)
    is_singular = torch.linalg.matrix_rank(matrix.nan_to_num(0, 0, 0)) < order
    demand(is_right & (info == 0) | is_singular, "the factors do not solve the system")


def least_squares(results: list[Tensor], given: Given) -> None:
    """The one driver of accelerators assumes full rank, so nothing is asked of any other matrix."""
    matrix, wanted, solution = given["self"], _wide(given["b"]), _wide(results[0])
    if solution.ndim < matrix.ndim:
        wanted, solution = wanted.unsqueeze(-1), solution.unsqueeze(-1)
    finite = matrix.nan_to_num(0, 0, 0)
    is_open = torch.linalg.matrix_rank(finite, rtol=given.get("rcond")) < min(matrix.shape[-2:])
    is_open = is_open | ~_norm(wanted).isfinite()
    residual = _wide(matrix) @ solution - wanted
    size = _norm(matrix) * _norm(solution) + _norm(wanted)
    is_least = _is_small(_wide(matrix).mH @ residual, _norm(matrix) * size, matrix)
    demand(is_least & size.isfinite() | is_open, "the solution is not that of least squares")
    if results[1].numel():
        squares = residual.abs().square().sum(-2, keepdim=True)
        is_right = _is_small(results[1].view_as(squares) - squares, size**2, matrix)
        demand(is_right | is_open, "the residuals are not those of the solution")


def rows_of_maxima(results: list[Tensor], given: Given) -> None:
    """In the mode "max", an embedding bag keeps the row that each maximum came from."""
    output, weight, rows = results[0], given["weight"], results[3]
    if given.get("mode") == 2 and rows.shape == output.shape and rows.numel():
        held = weight.gather(0, rows.long().clamp(0, len(weight) - 1))
        is_right = (held == output) | held.isnan() | (output == 0)  # An empty bag gives 0.
        demand(is_right, "a saved index does not lead to its maximum")


def top_in_any_order(results: list[Tensor], given: Given) -> None:
    (values, indices), source, dim = results, given["self"], given.get("dim", -1)
    right = source.topk(given["k"], dim, given.get("largest", True)).values
    found, right = (each.sort(dim).values + 0 for each in (values, right))
    demand(same_values(found, right), "the values are not the top ones")
    if source.ndim:
        assert_points_to(values, indices, source, dim, 1, True)


def unique_in_any_order(results: list[Tensor], given: Given) -> None:
    source = given["self"]
    right, counts = source.unique(return_counts=True)
    values, order = results[0].sort()
    demand(same_values(values + 0, right + 0), "the values are not the distinct ones")
    if given.get("return_inverse"):
        demand(same_values(results[0][results[1]] + 0, source + 0), "the inverse is wrong")
    if given.get("return_counts"):
        demand(results[2][order] == counts, "the counts are wrong")
