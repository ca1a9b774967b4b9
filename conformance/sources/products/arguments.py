"""A `Product` describes one low-precision matrix product. This file makes its arguments."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from conformance.inputs import every_value
from conformance.oracles.quantized import factors, products
from conformance.torchapi.dtypes import E8M0, FLOAT4, format_of

Tensor = torch.Tensor
Values = Literal["exact", "random", "positive", "extreme", "nan"]
Layout = Literal["usual", "padded", "row-major", "column-major"]
Magnitude = Literal["usual", "tiny", "huge"]
Cut = Literal["rows", "inner", "columns", "batch"]

# For each recipe, the kind of scaling of the left factor and of the right one.
RECIPES = {
    "per-tensor": (products.PER_TENSOR,) * 2,
    "per-row": (products.PER_ROW,) * 2,
    "1x128+1x128": (products.BLOCKS_OF_128,) * 2,
    "1x128+128x128": (products.BLOCKS_OF_128, products.SQUARES_OF_128),
    "128x128+1x128": (products.SQUARES_OF_128, products.BLOCKS_OF_128),
    **dict.fromkeys(("mxfp8", "mxfp8-unswizzled"), (products.BLOCKS_OF_32,) * 2),
    **dict.fromkeys(("mxfp4", "mxfp4-unswizzled"), (products.BLOCKS_OF_32,) * 2),
    **dict.fromkeys(("nvfp4", "nvfp4+per-tensor"), (products.BLOCKS_OF_16,) * 2),
}
_ALIGNMENT = 64  # Elements by which a padded matrix's rows lie further apart.
_OFFSET = 256  # Bytes, which is the most alignment that cuBLAS asks of a pointer.
_DIRECTIONS = {"usual": 0, "tiny": -1, "huge": 1}
_MEAN_TERM = 4  # Of exact values, in units of the least term. The scales make up most of it.


@dataclass(frozen=True)
class Product:
    """Describes a call. Each size is rounded up to one that PyTorch takes for the recipe."""

    op: str  # As "_scaled_mm".
    rows: int
    inner: int
    columns: int
    dtype: torch.dtype = torch.float8_e4m3fn  # Of the left factor, unless the recipe has float4.
    right_dtype: torch.dtype | None = None  # It is the left one's, or the op's own, by default.
    out_dtype: torch.dtype | None = None
    recipe: str = ""  # One of `RECIPES`, for an op that has scales.
    # "bias", "scale_result", "use_fast_accum" or "contraction_dim".
    options: tuple[str, ...] = ()
    cut: Cut = "rows"  # What a grouped op divides.
    groups: tuple[int, ...] = ()  # Their sizes, which replace the size that is cut.
    spare: int = 0  # How much of that size lies after the last group.
    group_size: int = 32  # This and `tiles` are for int4 weights.
    tiles: int = 2
    # With "exact", each sum is the same in any order. "extreme" ones span the dtype's range.
    values: Values = "exact"
    layout: Layout = "usual"
    gradients: bool = False
    seed: int = 0
    # Of the left factor's scales and of the right one's. Integer weights are the right factor.
    magnitudes: tuple[Magnitude, Magnitude] = ("usual", "usual")
    is_offset: bool = False  # Each tensor then starts some way into its storage.
    is_varied: bool = True  # If not, the call is made once, which spares a large one much time.

    @property
    def steps(self) -> dict[str, int]:
        """Gives what each size must be a multiple of, for all of PyTorch's backends to take it."""
        steps = {"rows": 1, "inner": 16, "columns": 16}
        if self.op == "_grouped_mm":  # Each stride must be a multiple of 16 bytes.
            whole = 16 // self.dtype.itemsize
            is_aligned = self.gradients or self.layout == "column-major"
            return {"rows": whole if is_aligned else 1, "inner": whole, "columns": whole}
        if self.op == "_int_mm":
            return {"rows": 1 if self.layout == "usual" else 8, "inner": 8, "columns": 8}
        if "pack" in self.op:
            return steps | {"inner": max(self.group_size, 16 * self.tiles), "columns": 32}
        if "128" in self.recipe:
            left, right = (kind == products.SQUARES_OF_128 for kind in RECIPES[self.recipe])
            # Only v2 pads each row of a square's scales to 16 bytes.
            inner = 512 if (left or right) and not self.op.endswith("v2") else 128
            return {"rows": 128 if left else 4, "inner": inner, "columns": 128 if right else 16}
        if "unswizzled" in self.recipe:
            return {"rows": 32, "inner": 128, "columns": 32}
        if "fp" in self.recipe:
            return steps | {"rows": 32 if self.groups else 1, "inner": 32}
        return steps

    @property
    def group_sizes(self) -> list[int]:
        return [factors.round_up(size, self.steps.get(self.cut, 1)) for size in self.groups]

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {n: factors.round_up(getattr(self, n), step) for n, step in self.steps.items()}
        if self.groups and self.cut != "batch":
            spare = factors.round_up(self.spare, self.steps[self.cut])
            sizes[self.cut] = sum(self.group_sizes) + spare
        if self.op == "_int_mm":  # CUDA takes no fewer.
            sizes["rows"] = max(sizes["rows"], factors.round_up(17, self.steps["rows"]))
        if self.op == "_scaled_mm" and "128" in self.recipe:  # One block would count as a row.
            sizes["inner"] = max(sizes["inner"], 256)
        return sizes


def offset(argument: Any) -> Any:
    """Moves each tensor further into a storage of its own, and keeps its strides and alignment."""
    if isinstance(argument, list):
        return [offset(each) for each in argument]
    if not isinstance(argument, Tensor):
        return argument
    held = torch.empty(0, dtype=torch.uint8).set_(argument.untyped_storage())
    # A kernel that reads these as the ends of groups must stay inside its factors.
    filler = 0 if argument.dtype == torch.int32 else 65
    moved = torch.cat([held.new_full((_OFFSET,), filler), held]).view(argument.dtype)
    start = int(argument.storage_offset()) + _OFFSET // argument.itemsize
    return moved.as_strided(argument.shape, argument.stride(), start)


class Arguments:
    """Draws the arguments of one product. The same product always gets the same ones."""

    def __init__(self, product: Product) -> None:
        self._product, self._random = product, torch.Generator().manual_seed(product.seed)
        self._rows, self._inner, self._columns = product.sizes.values()
        self._is_exact = product.values == "exact"

    def by_name(self) -> dict[str, Any]:
        """For int4, `mat2` holds the weights' codes, which are yet to be packed."""
        product = self._product
        if "pack" in product.op:
            return self._with_weights()
        left = FLOAT4 if "fp4" in product.recipe else product.dtype
        assert left
        has_batches = {"rows": (0, 1), "inner": (0, 0), "columns": (1, 0), "batch": (1, 1)}
        first, second = (
            [len(product.groups)] * (n if product.groups else 0) for n in has_batches[product.cut]
        )
        a = self._matrix((*first, self._rows, self._inner), left, is_sparse=False)
        b = self._matrix((*second, self._columns, self._inner), product.right_dtype or left)
        given = {
            "self": self._laid_out(a, is_flipped=product.layout == "column-major"),
            "mat2": self._laid_out(b, is_flipped=product.layout == "row-major").mT,
        }
        if product.recipe:
            given |= self._scaling("a", self._rows) | self._scaling("b", self._columns)
        if product.groups and product.cut != "batch":
            given["offs"] = torch.tensor(product.group_sizes).cumsum(0).int()
        return given | self._options()

    def upstream(self, shape: tuple[int, ...]) -> Tensor:
        """Draws the gradient of the result."""
        return self._matrix(shape, self._product.dtype)

    def _options(self) -> dict[str, Any]:
        product, given = self._product, dict[str, Any]()
        if product.op == "_scaled_mm_v2":  # These two have no default.
            given = {"bias": None, "out_dtype": None}
        if product.out_dtype:
            given["out_dtype"] = product.out_dtype
        if "bias" in product.options:
            dtype = torch.float16 if product.out_dtype == torch.float16 else torch.bfloat16
            given["bias"] = (self._integers(-8, 8, self._columns) * 1.5).to(dtype)
        constants = {
            "scale_result": torch.tensor([0.25 if self._is_exact else 0.3]),
            "use_fast_accum": True,
            "contraction_dim": [1, 0],
        }
        return given | {name: constants[name] for name in constants if name in product.options}

    def _with_weights(self) -> dict[str, Any]:
        product, shape = self._product, (self._columns, self._inner)
        input = self._matrix((self._rows, self._inner), product.dtype, is_sparse=False)
        direction = _DIRECTIONS[product.magnitudes[1]]
        # In float16, tiny scales are subnormal. The input keeps the result in the normal range.
        binades = (12 if direction < 0 else 8) if product.dtype == torch.float16 else 40
        input, gain = input * 16.0**-direction, 2.0 ** (direction * binades)
        if product.op == "_weight_int8pack_mm":
            scales = self._scales(self._columns) / 64 * gain
            weights = self._matrix(shape, torch.int8)
            return {"self": input, "mat2": weights, "scales": scales.to(product.dtype)}
        groups = self._inner // product.group_size, self._columns
        codes, scales = self._integers(-8, 7, *shape), self._scales(*groups) / 16
        zeros = torch.randn(groups, generator=self._random) / 8
        if self._is_exact:  # A zero that is not 0 puts a term into each place of its group.
            codes *= self._mask(shape, 4 * _MEAN_TERM)
            zeros = self._mask(groups, 8 * _MEAN_TERM) / 16
        pairs = (torch.stack([scales, zeros], dim=2) * gain).to(product.dtype)
        given = {"self": input, "mat2": (codes + 8).byte()}
        return given | {"qGroupSize": product.group_size, "qScaleAndZeros": pairs}

    def _integers(self, least: int, most: int, *shape: int) -> Tensor:
        return torch.randint(least, most + 1, shape, generator=self._random)

    def _mask(self, shape: tuple[int, ...], mean_term: float) -> Tensor:
        """Keeps so few terms that the narrowest accumulator holds their sum, and a result too."""
        product = self._product
        bits = 12 if product.recipe else format_of(product.dtype).precision
        length = max(product.sizes.values()) if product.gradients else self._inner
        share: float = 2**bits / (mean_term * max(length, 1))
        return torch.rand(shape, generator=self._random) < share

    def _matrix(self, shape: tuple[int, ...], dtype: torch.dtype, is_sparse: bool = True) -> Tensor:
        kind = self._product.values
        if self._product.op == "_int_mm" or (dtype == torch.int8 and not self._is_exact):
            least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
            if kind == "extreme":  # Two such products overflow 16 bits, as in `vpmaddubsw`.
                return torch.where(self._integers(0, 3, *shape) > 0, least or most, most).to(dtype)
            return self._integers(0 if kind == "positive" else least, most, *shape).to(dtype)
        if dtype == FLOAT4:  # Its sums are exact in float32, whatever the codes.
            codes = self._integers(0, 255, *shape[:-1], shape[-1] // 2).byte()
            return (codes & 0x77 if kind == "positive" else codes).view(dtype)
        if self._is_exact:
            signs = self._integers(0, 1, *shape) * 2 - 1
            return (signs * self._mask(shape, _MEAN_TERM) if is_sparse else signs).to(dtype)
        if kind == "extreme" and dtype.itemsize == 1:
            finite = every_value(dtype).float().nan_to_num(0, 0, 0)
            # Each row keeps to a few binades, so that the subnormal ones are not drowned.
            start = self._integers(0, 15, *shape[:-1], 1) * 8
            codes = start + self._integers(0, 7, *shape) + 128 * self._integers(0, 1, *shape)
            return finite[codes].to(dtype)
        values = torch.randn(shape, generator=self._random) * 2
        if kind == "nan" and values.numel():
            values.view(-1)[self._integers(0, values.numel() - 1, 1)] = math.nan
        return (values.abs() if kind == "positive" else values).to(dtype)

    def _laid_out(self, matrix: Tensor, *, is_flipped: bool) -> Tensor:
        if is_flipped:
            return matrix.mT.contiguous().mT
        if self._product.layout != "padded":
            return matrix
        raw = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
        # In float8 and in float4 too, the byte 65 is an ordinary number.
        wide = raw.new_full((*raw.shape[:-1], raw.shape[-1] + _ALIGNMENT), 65)
        wide[..., _ALIGNMENT:] = raw
        return wide.view(matrix.dtype)[..., _ALIGNMENT:]

    def _scales(self, *shape: int) -> Tensor:
        if self._is_exact:
            return 2.0 ** self._integers(0, 1, *shape)
        return torch.rand(shape, generator=self._random) * 0.75 + 0.125

    def _exponent(self, side: str) -> int:
        """Gives the power of two that moves a factor's scales. Each sum stays a normal float32."""
        left, right = (_DIRECTIONS[each] for each in self._product.magnitudes)
        return (left if side == "a" else right) * (100 if left == -right else 40)

    def _scaling(self, side: str, rows: int) -> dict[str, Any]:
        """Makes the scales of one factor, which has this many rows once `inner` is last."""
        product = self._product
        kind, is_v2 = RECIPES[product.recipe][side == "b"], product.op.endswith("v2")
        is_swizzled = "fp" in product.recipe and "unswizzled" not in product.recipe
        is_batched = bool(product.groups) and product.cut not in (
            "inner",
            "rows" if side == "a" else "columns",
        )
        exponent = self._exponent(side)
        if is_swizzled:
            scales = self._swizzled(kind, rows, exponent, is_batched=is_batched)
        elif product.groups:
            count = len(product.groups)
            shape = (
                (count, rows) if is_batched else (rows * (count if product.cut == "inner" else 1),)
            )
            scales = self._scales(*shape) * 2.0**exponent
        elif kind == products.BLOCKS_OF_32:
            scales = self._block_scales(kind, rows, self._inner // 32, exponent)
        else:
            scales = self._plain_scales(kind, rows, is_right=side == "b", is_v2=is_v2)
            scales *= 2.0**exponent
        if not is_v2:
            return {f"scale_{side}": scales}
        levels = [(scales, kind, int(is_swizzled))]
        if product.recipe == "nvfp4+per-tensor":
            overall = self._scales(len(product.groups) or 1) / 4 * 2.0**exponent
            levels.append((overall, products.PER_TENSOR, 0))
        names = f"scale_{side}", f"recipe_{side}", f"swizzle_{side}"
        return dict(zip(names, map(list, zip(*levels, strict=True)), strict=True))

    def _plain_scales(self, kind: int, rows: int, *, is_right: bool, is_v2: bool) -> Tensor:
        if kind == products.PER_TENSOR:  # Neither is 1, and nor is their product.
            return self._scales() * (2 if is_right else 1 / 16)
        if kind == products.PER_ROW:
            return self._scales(1, rows) if is_right else self._scales(rows, 1)
        blocks = self._inner // products.BLOCK_SIZES[kind]
        if kind == products.BLOCKS_OF_128:
            scales = self._scales(blocks, rows)
            return scales if is_right and not is_v2 else scales.mT
        scales = self._scales(rows // 128, factors.round_up(blocks, 4))
        return scales.mT if is_right or is_v2 else scales

    def _block_scales(self, kind: int, rows: int, blocks: int, exponent: int) -> Tensor:
        if kind == products.BLOCKS_OF_16 and exponent:
            # These are the codes of e4m3's subnormal numbers, and of those from 256 to 448.
            least, most = (1, 7) if exponent < 0 else (120, 126)
            return self._integers(least, most, rows, blocks).byte().view(torch.float8_e4m3fn)
        if kind == products.BLOCKS_OF_16:
            return self._scales(rows, blocks).to(torch.float8_e4m3fn)
        least, most = (126, 127) if self._is_exact else (123, 128)  # 127 stands for 1.
        exponents = self._integers(least, most, rows, blocks) + exponent
        if self._product.values == "extreme" and not exponent:
            exponents += self._integers(-30, 30, rows, 1)
        assert E8M0
        return exponents.byte().view(E8M0)

    def _swizzled(self, kind: int, rows: int, exponent: int, *, is_batched: bool) -> Tensor:
        """Each group's scales are padded with zeros to whole tiles, and follow the last one's."""
        product, block = self._product, products.BLOCK_SIZES[kind]
        sizes = [(rows, self._inner)] * (len(product.groups) or 1)
        if product.groups and not is_batched:
            cut = product.group_sizes
            cut.append(product.sizes[product.cut] - sum(cut))
            sizes = [
                (rows, size) if product.cut == "inner" else (size, self._inner) for size in cut
            ]
        parts = []
        for height, inner in sizes:
            scales = self._block_scales(kind, height, inner // block, exponent)
            parts.append(torch.zeros(factors.swizzled_size(*scales.shape), dtype=torch.uint8))
            parts[-1][factors.swizzled_places(*scales.shape)] = scales.view(torch.uint8)
        flat = torch.cat(parts).view(scales.dtype)
        if not product.groups:
            return flat
        if is_batched:
            return flat.view(len(parts), -1)
        if product.cut == "inner":
            return flat.view(factors.round_up(rows, factors.TILE_ROWS), -1)
        return flat.view(-1, factors.round_up(self._inner // block, factors.TILE_BLOCKS))
