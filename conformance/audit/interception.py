"""Hands each ATen call that a script makes on a device to a handler, in all of its threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from conformance.audit.threads import in_every_thread
from conformance.devices import following_private, torch_private
from conformance.devices.torch_private import Op, tensors_in

# It is given the op, its arguments by name, and a function that makes the call. It returns what
# that function returns.
Handler = Callable[[Op, dict[str, Any], Callable[[], Any]], Any]


class _Interceptor:
    def __init__(self, handler: Handler, device_type: str, *, wraps_tensors: bool) -> None:
        self._handler, self._device_type = handler, device_type
        self._wraps_tensors = wraps_tensors
        self.is_on = True

    def __call__(self, op: Op, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        if torch_private.is_tracing(tensors):
            return op(*args, **kwargs)
        if not self._wraps_tensors and any(map(torch_private.takes_ops_itself, tensors)):
            return NotImplemented  # The subclass goes first, and the calls that it makes come here.
        types, target = [tensor.device.type for tensor in tensors], kwargs.get("device")
        every = (*types, target.type) if target else types
        ours = (each for each in every if self._device_type in ("", each))
        if not (self.is_on and (device_type := next(ours, ""))):
            return op(*args, **kwargs)
        if kernel := torch_private.composite_kernel(op, device_type):
            with following_private.Follow(self):
                return kernel(*args, **kwargs)
        arguments = torch_private.by_name(op, args, kwargs)
        is_first = device_type not in types
        function = partial(torch_private.as_a_first_call, op) if is_first else op
        return self._handler(op, arguments, partial(function, *args, **kwargs))


@contextmanager
def intercepting(
    handler: Handler, device_type: str = "", *, wraps_tensors: bool = False
) -> Iterator[None]:
    """With no type, it takes the calls on every device, even one that the script loads later."""
    interceptor = _Interceptor(handler, device_type, wraps_tensors=wraps_tensors)
    torch_private.usual_dispatch_keys()  # It starts a thread, which must not be intercepted.
    try:
        with in_every_thread(following_private.Follow(interceptor)):
            yield
    finally:
        interceptor.is_on = False
