"""Ways to reach a tensor's memory or its graph, many of which bypass `__torch_function__`.

Each takes a float32 image, and returns a tensor that depends on all of its values.
"""

import contextlib
import copy
import ctypes
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
import torchvision
from torch.utils import dlpack
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import noise


def assign_data(x):
    y = torch.zeros(1)
    y.data = x
    return y + 1


def assign_own_data(x):
    x.data = x + 1
    return x * 2


def read_address(x):
    x = x.contiguous()
    return torch.frombuffer(bytearray(ctypes.string_at(x.data_ptr(), x.nbytes)), dtype=x.dtype)


def save_and_load(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def swap(x):
    torch.utils.swap_tensors(x, y := torch.zeros(1))
    return y + x


def set_as_gradient(x):
    y = torch.zeros(x.shape, requires_grad=True)
    y.grad = x
    torch.optim.SGD([y], 1).step()
    return y.detach()


def without_dispatch(x):
    with torch._C.DisableTorchFunctionSubclass():
        return x + 1


def regroup(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1) + x.contiguous().view(-1) + x.stride(0)


def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


def add_in_place(x: torch.Tensor) -> torch.Tensor:
    return x.add_(1)


def multiply_in_place(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return x.mul_(factor)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x, factor)
        return x * factor.item()

    @staticmethod
    def backward(context, gradient):
        x, factor = context.saved_tensors
        return gradient * factor, (gradient * x).sum()


class AddInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x, term):
        context.mark_dirty(x)
        return x.add_(term.item())

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.sum()


def gradient_of(function):
    def gradient(x):
        x.requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    return gradient


def gradient_of_weight(function):
    def gradient(x):
        weight = torch.tensor(3.0, requires_grad=True)
        return torch.autograd.grad((function(x, weight) * weight).sum(), weight)[0]

    return gradient


def backward(x):
    x.requires_grad = True
    x.square().sum().backward()
    return x.grad


def train_parameter(x):
    module = torch.nn.Module()
    module.pixels = torch.nn.Parameter(x)
    assert type(module.pixels) is torch.nn.Parameter
    module.pixels.square().sum().backward()
    torch.optim.SGD(module.parameters(), 0.25).step()
    return x + 0  # which the parameter aliases


def returns_itself(x):
    assert x.requires_grad_() is x
    assert x.requires_grad_(False).sqrt_() is x
    assert torch.add(x, 1, out=x) is x
    return x


MUST_WORK = {
    "Parameter": train_parameter,
    "frozen Parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "autograd.grad": gradient_of(square),
    "backward": backward,
    "Function": gradient_of(lambda x: Scale.apply(x, torch.tensor(3.0))),
    "Function of a weight": gradient_of_weight(Scale.apply),
    "Function in place": gradient_of_weight(AddInPlace.apply),
    "in place with a weight": gradient_of_weight(lambda x, weight: torch.jit.script(square)(x.mul_(weight))),
    "TorchScript in place with a weight": gradient_of_weight(
        lambda *x: torch.jit.script(multiply_in_place)(*x)
    ),
    "loss of a real tensor": gradient_of(lambda x: torch.nn.functional.mse_loss(torch.ones(x.shape), x)),
    "TorchScript after a reshape": lambda x: torch.jit.script(regroup)(x.transpose_(1, 2).unsqueeze_(0)),
    "trace": lambda x: torch.jit.trace(square, x, check_trace=False)(x + 1),
    "identity": returns_itself,
    "TorchScript": lambda x: torch.jit.script(regroup)(x),
    "TorchScript in place": lambda x: torch.jit.script(add_in_place)(x) + x,
    "TorchScript's gradient": gradient_of(lambda x: torch.jit.script(square)(x)),
    "from_dlpack": torch.from_dlpack,
    "NumPy's from_dlpack": lambda x: torch.from_numpy(np.from_dlpack(x).copy()),
    "asarray": lambda x: torch.from_numpy(np.asarray(x)),
    "data_ptr": read_address,
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage()),
    "set_": lambda x: torch.empty(0).set_(x) + 1,
    "own set_": lambda x: x.set_(torch.ones(4)) + 1,
    "own data": assign_own_data,
    "data": lambda x: x.data,
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "torch.asarray": lambda x: torch.asarray(x) + 1,
    "Tensor": lambda x: torch.Tensor(x) + 1,
    "list": lambda x: torch.tensor([x[0, 0, 0], x[1, 2, 3]]),
    "gradient": set_as_gradient,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "multiprocessing": lambda x: pickle.loads(ForkingPickler.dumps(x)),
    "share_memory_": lambda x: x.share_memory_(),
    "save": save_and_load,
    "copy": copy.copy,
    "C++ operator": lambda x: torchvision.ops.roi_align(x[None], torch.tensor([[0.0, 1, 1, 4, 4]]), 2),
    "C++ encoder": lambda x: torchvision.io.encode_png((x * 99).byte()),
    "without __torch_function__": without_dispatch,
}
MAY_RAISE = {
    "to_dlpack": lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x)) + 1,
    "assigned data": assign_data,
    "swap_tensors": swap,
    "Variable": lambda x: torch.autograd.Variable(x) + 1,
    "as_subclass": lambda x: torch.Tensor.as_subclass(x, torch.Tensor) + 1,
    "_make_subclass": lambda x: torch.Tensor._make_subclass(torch.Tensor, x) + 1,
    "TensorBase": lambda x: torch._C.TensorBase.__new__(torch.Tensor, x) + 1,
    "buffer": lambda x: torch.frombuffer(memoryview(x), dtype=x.dtype),
    "nested": lambda x: torch.nested.nested_tensor([x, x]).unbind()[1],
    "vmap": lambda x: torch.vmap(square)(x),
    "func.grad": lambda x: torch.func.grad(lambda y: y.square().sum())(x),
    "compile": lambda x: torch.compile(square, backend="eager")(x),
    "compile with AOTAutograd": lambda x: torch.compile(regroup, backend="aot_eager")(x),
}


def check_access(access, may_raise=False):
    """Compares with the plain result: for the caller's own tensor, a pending one and a materialized one."""

    def materialized(x):
        (x := x * 2).sum()
        return x

    def image():
        return noise(6, 7, 3, dtype=torch.float32).permute(2, 0, 1)

    for make in (lambda x: x, lambda x: torch.stack([x, x * 2])[1], lambda x: x * 2, materialized):
        compose = dalivision.Compose([lambda x, make=make: access(make(x))], lazy=True)
        try:
            result = compose(image())
        except (RuntimeError, TypeError):
            if may_raise:
                continue
            raise
        expected = access(make(image()))
        assert type(result) is type(expected)
        assert torch.equal(result, expected)


def check_all():
    """Run it in a process of its own. It prints each name first, to show which one has crashed."""
    for name, access in MAY_RAISE.items():
        print(name, flush=True)
        check_access(access, may_raise=True)
        with contextlib.suppress(RuntimeError, TypeError):
            dalivision.Compose([v2.ToDtype(torch.float32), access]).explain(noise(3, 6, 7))
