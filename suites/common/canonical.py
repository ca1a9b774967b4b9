"""For ops whose result is not unique: tensors that are the same for every right result.

Each takes the op's results and then its arguments, all on the CPU. Repro scripts hold their source.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def only_the_shape(results: list[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    return []


def sorted_with_any_ties(
    results: list[Tensor], input: Tensor, dim: int = -1, *args: Any, **options: Any
) -> list[Tensor]:
    """The indices are a permutation that puts the input in order."""
    if options.get("stable"):
        return results
    return [*results[:-1], input.gather(dim, results[-1]), results[-1].sort(dim).values]


def top_with_any_ties(
    results: list[Tensor],
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> list[Tensor]:
    values, indices = results
    picked = input.gather(dim, indices)
    if not sorted:
        values, order = values.sort(dim)
        picked = picked.gather(dim, order)
    are_distinct = torch.atleast_1d(indices).sort(dim).values.diff(dim=dim) != 0
    return [values, picked, are_distinct]


def pick_with_any_ties(
    results: list[Tensor], input: Tensor, dim: int = -1, *args: Any, **options: Any
) -> list[Tensor]:
    """One index along `dim`, which must hold the value."""
    if len(results) == 1:
        return results
    values, indices = results
    indices = indices if indices.ndim == input.ndim else indices.unsqueeze(dim)
    return [values, input.gather(dim, indices)]


def kth_with_any_ties(
    results: list[Tensor], input: Tensor, k: int, *args: Any, **options: Any
) -> list[Tensor]:
    return pick_with_any_ties(results, input, *args, **options)


def any_mode(
    results: list[Tensor], input: Tensor, dim: int = -1, *args: Any, **options: Any
) -> list[Tensor]:
    """Of several values that are equally common, any is the mode."""
    values, picked = pick_with_any_ties(results, input, dim)
    return [picked == values.view(picked.shape), (input == picked).sum(dim)]


def scan_with_any_ties(results: list[Tensor], input: Tensor, dim: int) -> list[Tensor]:
    values, indices = results
    positions = torch.ones_like(indices).cumsum(dim) - 1
    return [values, input.gather(dim, indices), indices <= positions]


def _pooled(results: list[Tensor], input: Tensor, dims: int) -> list[Tensor]:
    planes = input.flatten(-dims)
    return [results[0], *(planes.gather(-1, indices.flatten(-dims)) for indices in results[1:])]


def pooled_1d(results: list[Tensor], input: Tensor, *args: Any, **options: Any) -> list[Tensor]:
    return _pooled(results, input, 1)


def pooled_2d(results: list[Tensor], input: Tensor, *args: Any, **options: Any) -> list[Tensor]:
    return _pooled(results, input, 2)


def pooled_3d(results: list[Tensor], input: Tensor, *args: Any, **options: Any) -> list[Tensor]:
    return _pooled(results, input, 3)


def _wide(results: list[Tensor]) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in results]


def svd_product(results: list[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    u, s, vh = _wide(results)
    rank = s.shape[-1]
    return [s, u[..., :rank] * s.unsqueeze(-2) @ vh[..., :rank, :], u.mH @ u, vh @ vh.mH]


def legacy_svd_product(results: list[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    u, s, v = results
    return svd_product([u, s, v.mH])


def qr_product(results: list[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    q, r = _wide(results)
    return [r.mH @ r, r.tril(-1), *([q @ r, q.mH @ q] if q.ndim > 1 else [])]


def reflected_product(results: list[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    packed, scales = _wide(results)
    rank = min(packed.shape[-2:])
    q = torch.linalg.householder_product(packed[..., :rank], scales)
    return qr_product([q, packed[..., :rank, :].triu()])


def ldl_inverse(results: list[Tensor], *args: Any, hermitian: bool = False) -> list[Tensor]:
    """The pivots may differ, and what the factors solve may not."""
    packed, pivots = _wide(results[:1])[0], results[1]
    if not ((pivots.abs() >= 1) & (pivots.abs() <= packed.shape[-1])).all():
        raise IndexError("a pivot is out of range")  # The solver would trust it.
    wanted = torch.eye(packed.shape[-1], dtype=packed.dtype).expand(packed.shape)
    return [torch.linalg.ldl_solve(packed, pivots, wanted, hermitian=hermitian), *results[2:]]


def eigh_product(results: list[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    values, vectors = _wide(results)
    return [values, vectors * values.unsqueeze(-2) @ vectors.mH, vectors.mH @ vectors]


def distinct_in_any_order(
    results: list[Tensor], input: Tensor, *args: Any, **options: Any
) -> list[Tensor]:
    """With `sorted=False`, the inverse and the counts go by the order that the device chose."""
    if options.get("sorted", True) or options.get("dim") is not None:
        return results
    values, order = results[0].sort()
    inverse = [results[0][results[1]]] if options.get("return_inverse") else []
    return [values, *inverse, *([results[-1][order]] if options.get("return_counts") else [])]


def eigenvalues_in_any_order(results: list[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    values = _wide(results)[0]
    in_order = torch.complex(values.real.sort().values, values.imag.sort().values)
    if len(results) == 1:
        return [in_order]
    vectors = _wide(results)[1]
    # Adding the input gives the residual a size, against which its error can be measured.
    matrix = args[0].to(vectors.dtype)
    residual = matrix @ vectors - vectors * values.unsqueeze(-2)
    return [in_order, matrix + residual, torch.linalg.vector_norm(vectors, dim=-2)]


CANONICAL: dict[str, Callable[..., list[Tensor]]] = {
    **dict.fromkeys(("empty", "empty_like", "empty_permuted", "empty_strided"), only_the_shape),
    **dict.fromkeys(("new_empty", "new_empty_strided", "resize_", "resize_as_"), only_the_shape),
    **dict.fromkeys(("sort", "argsort"), sorted_with_any_ties),
    **dict.fromkeys(("median", "nanmedian"), pick_with_any_ties),
    **dict.fromkeys(("cummax", "cummin"), scan_with_any_ties),
    **dict.fromkeys(("qr", "linalg.qr"), qr_product),
    **dict.fromkeys(("linalg.eig", "linalg.eigvals"), eigenvalues_in_any_order),
    **{
        f"nn.functional.{kind}max_pool{dims}d": pooled
        for dims, pooled in ((1, pooled_1d), (2, pooled_2d), (3, pooled_3d))
        for kind in ("", "adaptive_", "fractional_")
    },
    **dict.fromkeys(("linalg.ldl_factor", "linalg.ldl_factor_ex"), ldl_inverse),
    "geqrf": reflected_product,
    "unique": distinct_in_any_order,
    "topk": top_with_any_ties,
    "kthvalue": kth_with_any_ties,
    "mode": any_mode,
    "svd": legacy_svd_product,
    "linalg.svd": svd_product,
    "linalg.eigh": eigh_product,
}
