"""Every private torch API that adapters and emulators rely on. Each has a test."""

import ctypes
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from itertools import takewhile
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch._functorch import vmap
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _python_dispatch, _pytree, backend_registration

Op = Any  # An overload, such as `torch.ops.aten.histc.default`.

_C: Any = torch._C
_CPU = torch.device("cpu")
_CPU_KEY = _C.DispatchKey.CPU
_PYTHON = _C.DispatchKey.Python
_TRACERS = [getattr(_C._TorchDispatchModeKey, key) for key in ("FAKE", "FUNCTIONAL", "PROXY")]
_DLPACK_EXTENSION_DEVICE = 12
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# Steps of torch that faults replace.
VMAP_STEP = vmap._flat_vmap
RESTORE_LOCATION_STEP = torch.serialization._get_restore_location


def can_emulate() -> bool:
    """Whether this torch lets a backend be written in Python alone."""
    return hasattr(backend_registration, "_setup_privateuseone_for_python_backend") and hasattr(
        torch.UntypedStorage, "_swap_data_ptr_"
    )


def custom_backend_name() -> str | None:
    """The device type that holds this process's one PrivateUse1 slot, if any does."""
    name: str = _C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def register_backend(name: str, module: object) -> None:
    backend_registration._setup_privateuseone_for_python_backend(name, module)


def relabel(buffer: torch.Tensor, card: int) -> torch.Tensor:
    """A tensor on `card` that owns the memory of this CPU tensor."""
    capsule = _C._to_dlpack(buffer)
    # A DLTensor starts with its data pointer, then its device's type and index.
    address = _capsule_address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(address)[:] = [_DLPACK_EXTENSION_DEVICE, card]
    tensor: torch.Tensor = _C._from_dlpack(capsule)
    return tensor


def host_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same bytes as CPU storage. It does not keep them alive."""
    alias: torch.UntypedStorage = _C._construct_storage_from_data_pointer(
        storage.data_ptr(), _CPU, storage.nbytes()
    )
    return alias


def replace_memory(storage: torch.UntypedStorage, donor: torch.UntypedStorage) -> None:
    """Give `storage`, and so all its views, the memory of `donor`."""
    # A swap needs equal sizes or one empty side, so the old memory is swapped out first.
    nothing = relabel(torch.empty(0, device=_CPU), storage.device.index).untyped_storage()
    for other in (nothing, donor):
        _C.StorageBase._swap_data_ptr_(storage, other)


def copy_lazy_bits(source: torch.Tensor, target: torch.Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def run_cpu_kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel whatever the device. Safe for ops that touch only metadata."""
    return op._op_dk(_CPU_KEY, *args, **kwargs)


def map_leaves(function: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    """`value`, with `function` applied to each `kind` in it, in lists and tuples too."""
    if isinstance(value, (list, tuple)):
        items = [map_leaves(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, kind) else value


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        found = []
        for item in value:  # An audit does this several times for each call, so it seldom recurses.
            if isinstance(item, torch.Tensor):
                found.append(item)
            elif isinstance(item, (list, tuple)):
                found += tensors_in(item)
        return found
    return [value] if isinstance(value, torch.Tensor) else []


def flatten_registered(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """If its class is a registered pytree: its leaves, and what makes such a value of others."""
    if type(value) not in _pytree.SUPPORTED_NODES:
        return None
    leaves, structure = _pytree.tree_flatten(value)
    return leaves, structure.unflatten


MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """What pickling would save of a module, but for what any new module has."""
    blank = vars(torch.nn.Module())
    state: dict[str, Any] = module.__getstate__()
    return {key: value for key, value in state.items() if key not in blank or blank[key] != value}


def custom_op_name(function: object) -> str:
    """As "acme.histogram", if the function is an op that torch itself does not register."""
    op = getattr(function, "_opoverload", function)  # What `torch.library.custom_op` wraps.
    is_op = type(op).__module__ == "torch._ops"
    return str(op) if is_op and not str(op).startswith("aten.") else ""


def qualified_name(function: object) -> str:
    """Gives "acme::norm.out" for an overload, "acme::norm" for any other form of an op, or ""."""
    op = getattr(function, "_opoverload", function)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return str(op._qualified_op_name)
    if not isinstance(op, torch._ops.OpOverload):
        return ""
    return f"{op._schema.name}.{op._overloadname}" if op is function else str(op._schema.name)


def overloads_of(function: object) -> list[Op]:
    """Lists those that a call of the function may reach. There are none if it is no op."""
    op = getattr(function, "_opoverload", function)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, torch._ops.OpOverload) else []


def overload_for(packet: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
    return getattr(packet, _C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


@cache
def full_name_of(op: Op) -> str:
    """Does what `name_of` does, but gives "acme::add" for an op outside ATen."""
    return name_of(op) if op.namespace == "aten" else f"{op.namespace}::{name_of(op)}"


def cpu_kernel_key(op: Op) -> str:
    """Names the dispatch key of the kernel that the CPU would run, or gives "" if it has none."""
    explicit = "CompositeExplicitAutograd"
    keys = "CPU", f"{explicit}NonFunctional", explicit, "CompositeImplicitAutograd"
    found = (key for key in keys if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    return next(found, "") if _C._dispatch_has_kernel(op.name()) else ""


def run_own_cpu_kernel(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """A dispatch mode then sees the calls that the kernel makes, and not the op itself."""
    if not (key := cpu_kernel_key(op)):
        raise NotImplementedError(f"{op.name()} has no CPU kernel")
    return op._op_dk(getattr(_C.DispatchKey, key), *args, **kwargs)


class _Override(TorchFunctionMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, *args, **(kwargs or {}))


@contextmanager
def only_overriding(handler: Callable[..., Any]) -> Iterator[None]:
    """Hands each call of a torch function to the handler, with a backend's modes out of the way."""
    others = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        with _C._EnableTorchFunction(), _Override(handler):
            yield
    finally:
        for other in reversed(others):
            _C._push_on_torch_function_stack(other)


def files_that_register(namespace: str) -> list[str]:
    """The source files that, as far as torch knows, define this namespace's ops and kernels."""
    prefix = f"{namespace}::"
    names = [name for name in _C._dispatch_get_all_op_names() if name.startswith(prefix)]
    dumps = "\n".join(map(_C._dispatch_dump, names))
    files = re.findall(r"registered at (.+?):\d+", dumps)
    for name, definition in torch._library.custom_ops.OPDEFS.items():
        if name.startswith(prefix):
            kernels = [definition._init_fn, *definition._backend_fns.values()]
            files += [inspect.unwrap(kernel).__code__.co_filename for kernel in kernels]
    return list(dict.fromkeys(files))


@cache
def name_of(op: Op) -> str:
    """The name that all forms of an op share: "add" for `add_.Tensor`."""
    return shared_name(op._schema.name.partition("::")[2])


def shared_name(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def is_view(op: Op) -> bool:
    """Or a copy of one, or a change of sizes and strides alone."""
    return op.is_view or not {torch.Tag.view_copy, torch.Tag.inplace_view}.isdisjoint(op.tags)


@cache
def _parameters(op: Op) -> tuple[tuple[str, ...], frozenset[str]]:
    """The names of those that go by position, and of those that are written to."""
    arguments = op._schema.arguments
    return (
        tuple(argument.name for argument in arguments if not argument.kwarg_only),
        frozenset(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
    )


def returns_a_list(op: Op) -> bool:
    return [str(each.type) for each in op._schema.returns] == ["List[Tensor]"]


def written_names(op: Op) -> frozenset[str]:
    return _parameters(op)[1]


@cache
def out_names(op: Op) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if argument.is_out)


@cache
def integer_names(op: Op) -> frozenset[str]:
    """The parameters that take only an integer, such as a size, and no other number."""
    return frozenset(
        a.name for a in op._schema.arguments if str(a.type) in ("int", "Optional[int]")
    )


@cache
def integer_list_names(op: Op) -> frozenset[str]:
    """The parameters that take a list of integers, such as a shape."""
    return frozenset(a.name for a in op._schema.arguments if "List[int]" in str(a.type))


def results_of(op: Op, arguments: Mapping[str, Any], returned: Any) -> list[torch.Tensor]:
    """An op that writes to a list, as `_foreach_add_` does, returns nothing. The list stands in."""
    if returned is not None:
        return tensors_in(returned)
    return tensors_in([value for name, value in arguments.items() if name in written_names(op)])


def required_names(op: Op) -> dict[str, bool]:
    """Each parameter, and whether a call must give it."""
    return {argument.name: not argument.has_default_value() for argument in op._schema.arguments}


def default_arguments(op: Op) -> dict[str, Any]:
    """Gives the defaults other than None. A dispatch mode is not told of those that are used."""
    defaults = {a.name: a.default_value for a in op._schema.arguments if a.has_default_value()}
    return {name: value for name, value in defaults.items() if value is not None}


class Parameter(NamedTuple):
    name: str
    type: str  # As "Tensor", "Optional[Tensor]" or "float".
    defaults: list[Any]  # Its default, if it has one.
    is_keyword_only: bool


def parameters_of(op: Any) -> list[Parameter]:
    """Of an overload, an op with one overload, or what `torch.library.custom_op` returns."""
    return [
        Parameter(
            a.name, str(a.type), [a.default_value] if a.has_default_value() else [], a.kwarg_only
        )
        for a in overload_of(op)._schema.arguments
    ]


def overload_of(op: Any) -> Op:
    op = getattr(op, "_opoverload", op)
    return op.default if isinstance(op, torch._ops.OpOverloadPacket) else op


def why_mistyped(op: Op, arguments: Mapping[str, Any]) -> str:
    """Why these arguments do not have the types of the op's parameters, or "". Nothing is run."""
    args, kwargs = by_position(op, arguments)
    for at, (value, parameter) in enumerate(zip(args, op._schema.arguments, strict=False)):
        is_wrapped = isinstance(value, int | float | complex) and str(parameter.type) == "Tensor"
        if is_wrapped and at not in positions_that_refuse_numbers(op):
            args[at] = torch.tensor(value)
    try:
        _C._check_schema_allow_fake_script_object(op._schema, *args, **kwargs)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(first, second))


def storage_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory."""
    return id(tensor) if is_symbolic_zero(tensor) else tensor.untyped_storage().data_ptr()


def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    """Autograd has such tensors for a missing derivative. They have no memory, and never change."""
    return tensor._is_zerotensor()


def writes_to(tensor: torch.Tensor) -> int:
    """How many in-place ops have changed it, or a view of it."""
    return int(tensor._version)


def by_name(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(op)[0], args, strict=False)) | kwargs


def by_position(op: Op, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `by_name`."""
    rest = dict(arguments)
    return [rest.pop(name) for name in takewhile(rest.__contains__, _parameters(op)[0])], rest


def call_by_name(op: Op, arguments: Mapping[str, Any]) -> Any:
    args, kwargs = by_position(op, arguments)
    return op(*args, **kwargs)


def overload_named(name: str) -> Op | None:
    """Finds an op such as "add.Tensor" or "acme::norm.default". It imports nothing.

    It finds only one that the dispatcher has, and none of TorchScript's own.
    """
    namespace, _, name = name.rpartition("::")
    namespace, (packet, _, overload) = namespace or "aten", name.partition(".")
    if not _C._dispatch_has_kernel(f"{namespace}::{name.removesuffix('.default')}"):
        return None
    found = getattr(
        getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None
    )
    return found if isinstance(found, torch._ops.OpOverload) else None


def is_registered_by_torch(op: Op) -> bool:
    """Tells whether one of torch's own source files defines the op, or a kernel of it."""
    where = re.compile(r"registered at (.+?):\d+")
    files = where.findall(_C._dispatch_dump(op.name()))
    if definition := torch._library.custom_ops.OPDEFS.get(op.name()):
        files.append(getattr(inspect.getmodule(definition._init_fn), "__file__", None) or "")
    schemas = PurePath(where.findall(_C._dispatch_dump("aten::abs"))[0])
    built_in, package = schemas.parents[4], PurePath(torch.__file__).parent
    roots = built_in / "aten", built_in / "torch", built_in / "build", package
    # A vendor's op passes through these too, if it is registered from Python.
    tools = package / "library.py", package / "_library", package / "_custom_op"
    headers = package / "include"
    return any(
        any(map(path.is_relative_to, roots))
        and not any(map(path.is_relative_to, (*tools, headers)))
        for path in map(PurePath, files)
    )


def define_op(library: torch.library.Library, name: str, parameters: list[str]) -> Op:
    """Defines an op that returns nothing, under a name such as "norm" or "norm.out"."""
    library.define(f"{name}({', '.join(parameters)}) -> ()")
    return overload_named(f"{library.ns}::{name}")


def without_dispatch_modes() -> AbstractContextManager[object]:
    """Hides the calls inside the block from this thread's dispatch modes."""
    hidden: AbstractContextManager[object] = _python_dispatch._disable_current_modes()
    return hidden


_routers: dict[tuple[Op, str], Callable[..., Any]] = {}  # By op and dispatch key.
_routers_in_use: list[torch.library.Library] = []  # Their kernels last only as long as they do.


def reroute(op: Op, key: str, router: Callable[..., Any]) -> Callable[[], None]:
    """Has `router` choose the parts of a composite op on one backend. Returns what undoes that.

    It stands for PyTorch's own kernel, which asks what device it has. So it is no backend's
    replacement of the op, and an observer sees the calls that it makes.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, router, f"Autograd{key}")
    if key == "PrivateUse1":  # For inference mode. Elsewhere, a dispatch mode gets there first.
        library.impl(op, router, key)
    _routers[op, key] = router

    def undo() -> None:
        del _routers[op, key]
        library._destroy()

    _routers_in_use.append(library)
    return undo


def composite_kernel(op: Op, device_type: str) -> Callable[..., Any] | None:
    """PyTorch's kernel that makes this op of others, if that is what the device would run.

    One such as `linear` reaches a dispatch mode whole in inference mode. And an accelerator with
    no `_foreach_add` of its own gets a loop over `add`.
    """
    router = _routers.get((op, dispatch_key(device_type))) if _routers else None
    return router or _composite_kernel(op, device_type)


@cache
def _composite_kernel(op: Op, device_type: str) -> Callable[..., Any] | None:
    name = str(op).removeprefix("aten.").removesuffix(".default")
    if op.namespace != "aten" or has_kernel(name, dispatch_key(device_type)):
        return None
    is_a_loop = name.startswith("_foreach_") and device_type not in ("cpu", "meta")
    key = "CompositeExplicitAutograd" if is_a_loop else "CompositeImplicitAutograd"
    return partial(op._op_dk, getattr(_C.DispatchKey, key)) if has_kernel(name, key) else None


@cache
def generic_kernel(op: Op, device_type: str) -> Callable[..., Any] | None:
    """PyTorch's kernel below autograd that makes this op of others, if the device would run it."""
    name = str(op).removeprefix("aten.").removesuffix(".default")
    keys = "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"
    key = next((each for each in keys if has_kernel(name, each)), None)
    if key is None or has_kernel(name, dispatch_key(device_type)):
        return None
    return partial(op._op_dk, getattr(_C.DispatchKey, key))


def run_composite_kernel(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's C++ kernel, where `decompose` would prefer one written in Python."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def raising_in_backward(tensor: torch.Tensor, message: str) -> torch.Tensor:
    """The same values, whose backward pass raises from C++."""
    result: torch.Tensor = _C._functions.DelayedError(message, 1)(tensor)
    return result


def loop_over_lists(op: Op) -> Callable[..., Any]:
    """PyTorch's plain kernel of a `_foreach_*` op, which calls an op for each tensor."""
    return partial(op._op_dk, _C.DispatchKey.CompositeExplicitAutograd)


@contextmanager
def wrapping_own_composites(device_type: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Hands over each call of a composite op that the backend has replaced, inside a dispatch mode.

    Such a kernel runs above autograd, so the mode alone would see only the calls that it makes.
    `handler` gets the op, its arguments by name, and a function that makes the call. Before torch
    2.9 a kernel cannot be wrapped, and this does nothing.
    """

    def call_wrapper(op: Op, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Inside a dispatch mode, torch does not hand a kernel its keys.
        keys = _C._dispatch_keys(tensors_in([*args, *kwargs.values()])[0])
        call = partial(kernel.call_boxed, keys, *args, **kwargs)
        if not _C._len_torch_dispatch_stack():
            return call()
        # Under a mode, torch would look a Python kernel up by its name, and find this one again.
        with _python_dispatch._disable_current_modes():
            return handler(op, by_name(op, args, kwargs), call)

    key = f"Autograd{dispatch_key(device_type)}"
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    library = torch.library.Library("aten", "IMPL")
    for name in (each.removeprefix("aten::") for each in names if each.startswith("aten::")):
        if has_kernel(name, "CompositeImplicitAutograd") and hasattr(torch.library, "get_kernel"):
            op: Op = overload_named(name)
            if (op, dispatch_key(device_type)) in _routers:
                continue
            wrapped = partial(call_wrapper, op, torch.library.get_kernel(op, key))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That it overrides a kernel.
                library.impl(name, wrapped, key, allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def kernel_above_modes(op: Op, device_type: str) -> str:
    """Says how a custom op runs if a dispatch mode may never see it: "composite" or "autograd"."""
    name, key = op.name(), dispatch_key(device_type)

    def has(*keys: str) -> bool:
        return any(_C._dispatch_has_kernel_for_dispatch_key(name, each) for each in keys)

    if not _C._dispatch_has_kernel(name):
        return ""
    if has(f"Autograd{key}"):
        return "autograd"
    if has(key, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        return ""
    return "composite" if has("CompositeImplicitAutograd") else "autograd" * has("Autograd")


def takes_ops_itself(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass, such as `DTensor`, that turns each op into others."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def autograd_nodes_made() -> int:
    """By this thread. Each node has the number that this gave just before it was made."""
    return int(_C._autograd._get_sequence_nr())


def running_autograd_node() -> int | None:
    """Its number, or None outside a backward pass."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def aten_overloads() -> Iterator[Op]:
    for full_name in _C._dispatch_get_all_op_names():
        if full_name.startswith("aten::"):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def overloads_with_a_kernel(key: str) -> list[Op]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return [overload_named(n.removeprefix("aten::")) for n in names if n.startswith("aten::")]


def without_dispatch_key(key: str) -> AbstractContextManager[object]:
    guard: AbstractContextManager[object] = _C._SetExcludeDispatchKeyGuard(
        getattr(_C.DispatchKey, key), True
    )
    return guard


@cache
def out_overloads(name: str) -> tuple[str, ...]:
    """Those of an ATen op, as in "add.out", that Python's `out=` can reach."""
    packet = getattr(torch.ops.aten, name, None)
    return tuple(
        f"{name}.{overload}"
        for overload in (packet.overloads() if packet else ())
        if any(argument.is_out for argument in getattr(packet, overload)._schema.arguments)
        and torch.Tag.generated not in getattr(packet, overload).tags
    )


@cache
def positions_that_refuse_numbers(op: Op) -> tuple[int, ...]:
    """Where torch may hand a Python kernel a number for a tensor, but would not take it back."""
    if _C._should_allow_numbers_as_tensors(op._schema.name.partition("::")[2]):
        return ()
    return tuple(
        position
        for position, argument in enumerate(op._schema.arguments)
        if isinstance(argument.type, torch.TensorType)
    )


def has_kernel(aten_op: str, key: str) -> bool:
    name = f"aten::{aten_op}"
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def has_backend_fallback(key: str) -> bool:
    return bool(_C._dispatch_has_backend_fallback(_C._dispatch_key_parse(key)))


@cache
def dispatch_key(device_type: str) -> str:
    return str(_C._dispatch_key_for_device(device_type))


def lazy_metrics() -> Any:
    """The lazy backend's counters, as `counter_names` and `counter_value`."""
    return importlib.import_module("torch._lazy.metrics")


def run_pending_graph(device_type: str) -> None:
    """A tracing backend computes a tensor afresh whenever it is read, until its graph is cut."""
    if device_type == "lazy":
        importlib.import_module("torch._lazy").mark_step()
    elif device_type == "xla":
        importlib.import_module("torch_xla").sync()


def default_device() -> torch.device | None:
    """What `torch.set_default_device` has chosen."""
    return _device.CURRENT_DEVICE


def set_function_mode(mode: TorchFunctionMode, *, active: bool) -> None:
    """Switch a mode on or off outside any `with` block, leaving other modes in their order."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    stack = [other for other in reversed(stack) if other is not mode]
    if active:
        # Low down, so that open `with` blocks pop their own modes. A default device stays lowest.
        stack.insert(0 if default_device() is None else 1, mode)
    for other in stack:
        _C._push_on_torch_function_stack(other)


class Intercept(_python_dispatch.TorchDispatchMode):
    """Hands every ATen op inside the `with` block to `handler(op, *args, **kwargs)`.

    Of a higher-order op, such as `torch.cond`, the handler gets the ops that it is made of.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it imports it, which takes seconds.

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            return self._open_up(func, args, kwargs or {})
        # A mode switches these keys off. A kernel would then read zeros that have no memory, and
        # ignore the lazy conjugates and negations that it makes on the way.
        with (
            _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ZeroTensor, False),
            _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Conjugate, False),
            _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Negative, False),
        ):
            return self.handler(func, *args, **(kwargs or {}))

    def _open_up(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Most of them refuse to run in a mode, and do all their work in the functions given."""
        kernel = op.py_kernels.get(_C.DispatchKey.CompositeExplicitAutograd)
        if kernel is None or is_tracing(tensors_in(args)):
            return op(*args, **kwargs)

        def is_a_body(value: Any) -> bool:
            return callable(value) and not isinstance(value, torch._ops.OperatorBase)

        if op.name().startswith("flex_attention") or not any(map(is_a_body, args)):
            return self._inside(kernel, *args, **kwargs)
        return op(*(partial(self._inside, a) if is_a_body(a) else a for a in args), **kwargs)

    def _inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)


def is_tracing(tensors: list[torch.Tensor]) -> bool:
    """Tells whether a call is made with fake tensors, or only to be recorded in a graph."""
    has_a_mode = _C._len_torch_dispatch_stack() and any(map(_C._get_dispatch_mode, _TRACERS))
    return bool(has_a_mode) or torch._subclasses.FakeTensor in map(type, tensors)


@contextmanager
def only_intercepting(handler: Callable[..., Any]) -> Iterator[None]:
    """`Intercept`, with a backend's own modes out of the way."""
    suspended = (
        _python_dispatch._disable_current_modes() if _C._len_torch_dispatch_stack() else None
    )
    with (
        suspended or nullcontext(),
        _C.DisableTorchFunction(),
        _C._SetExcludeDispatchKeyGuard(_PYTHON, False),
        Intercept(handler),
    ):
        yield


@cache
def usual_dispatch_keys() -> tuple[Any, Any]:
    """Those that are switched on, and off, in a thread that has done nothing yet."""
    with ThreadPoolExecutor(1) as pool:
        getters = _C._dispatch_tls_local_include_set, _C._dispatch_tls_local_exclude_set
        included, excluded = (pool.submit(getter).result() for getter in getters)
    return included, excluded


@contextmanager
def usual_dispatch() -> Iterator[None]:
    """Inside a dispatch mode, ops count no writes and ignore lazy bits. This undoes that.

    It also switches off autocast, inference mode and the recording of gradients.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        _C._ForceDispatchKeyGuard(*usual_dispatch_keys()),
    ):
        yield


def as_a_first_call(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Makes a call that puts a new tensor on a device, from inside a dispatch mode.

    The lazy and xla backends wrap that tensor so that it can have views, but only while
    functionalization is on, and a mode switches it off.
    """
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False):
        return op(*args, **kwargs)


class python_overrides:
    """Switch `__torch_function__` and `__torch_dispatch__` on or off, in modes and subclasses."""

    def __init__(self, *, enabled: bool) -> None:
        self._functions = _C._EnableTorchFunction if enabled else _C.DisableTorchFunction
        self._enabled = enabled

    def __enter__(self) -> None:
        self._guards = self._functions(), _C._SetExcludeDispatchKeyGuard(_PYTHON, not self._enabled)
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
