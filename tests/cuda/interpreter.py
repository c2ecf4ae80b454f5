"""Run the Triton kernels on CPU tensors, under Triton's interpreter.

Only compiling and launching are replaced. Each launch gets copies of its buffers between guard
values, and every address that it loads or stores must lie within one of them. This checks the
kernels' logic, and says nothing of the compiled code or of speed.
"""

import contextlib
import ctypes

import numpy as np
import torch

from sparsekit.backends.cuda import launching

GUARD = 64  # bytes of 0xFF, which is NaN in every float type
DTYPES = {pointer: dtype for dtype, pointer in launching.POINTERS.items()} | {
    "*i8": torch.int8,
    "*u16": torch.uint16,
    "*i32": torch.int32,
    "*i64": torch.int64,
}


def extents(variant, named):
    """How many elements each buffer that is passed by its address must have."""
    if variant.module == "csr":
        width, (targets, begins, lengths) = named["vectors"] * variant.constants[3], named["pieces"]
        values = {"values": len(named["columns"])}
        if variant.constants[-1]:
            return values | dict.fromkeys("by", int((begins + lengths).max()) * width)
        sources = int(named["columns"].max()) + 1 if len(named["columns"]) else 0
        return values | {"b": sources * width, "y": (int(targets.max()) + 1) * width}
    if variant.function == "unpack":
        return {"dense": named["n_out"] * named["pitch"]}
    return {
        "x": named["rows"] * named.get("pitch", named["n_in"]),
        "bias": named["n_out"] * named["has_bias"],
        "y": named["rows"] * named["n_out"],
    }


class Interpreter:
    def __init__(self):
        self.launches, self._bounds = [], []
        self.spoil = lambda variant, output: None

    def bind(self, variant, device, programs, *last):
        return lambda *first: self.launch(variant, programs, [*first, *last])

    def launch(self, variant, programs, arguments):
        named = dict(zip(variant.kernel.arg_names, arguments, strict=False))
        counts, copies = extents(variant, named), {}
        for (name, given), kind in zip(list(named.items()), variant.types, strict=True):
            address = given.data_ptr() if torch.is_tensor(given) else given
            assert address % 16 == 0 or not kind.endswith(launching.ALIGNED), name
            if dtype := DTYPES.get(kind.removesuffix(launching.ALIGNED)):
                size = counts[name] * dtype.itemsize if name in counts else given.nbytes
                whole = np.full(size + 2 * GUARD, 0xFF, np.uint8)
                ctypes.memmove(whole.ctypes.data + GUARD, address, size)
                copies[name] = whole, address, size
                named[name] = torch.from_numpy(whole).view(dtype)[GUARD // dtype.itemsize :]
        self._bounds = [(whole.ctypes.data + GUARD, size) for whole, _, size in copies.values()]
        with np.errstate(all="ignore"):
            variant.kernel[programs,](*named.values(), *variant.constants)
        self.launches.append(variant)
        for whole, _, _ in copies.values():
            assert (whole[:GUARD] == 0xFF).all() and (whole[-GUARD:] == 0xFF).all()
        name = "y" if "y" in named else "dense"
        self.spoil(variant, named[name])
        whole, address, size = copies[name]
        ctypes.memmove(address, whole.ctypes.data + GUARD, size)

    def checking(self, access, mask_at):
        def checked(builder, pointers, *arguments, **named):
            mask = arguments[mask_at]
            mask.data = mask.data.astype(bool)  # which Triton 3.9 needs, and does not always make
            used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            within = sum((start <= used) & (used < start + size) for start, size in self._bounds)
            assert np.all(within), "a kernel went outside its buffers"
            return access(builder, pointers, *arguments, **named)

        return checked


def _teach_bfloat16(patch, module):
    """The interpreter holds bfloat16 as integers, which it truncates to and multiplies as such."""
    tl, builder, Handle = module.tl, module.InterpreterBuilder, module.TensorHandle
    cast, dot = builder.cast_impl, builder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_impl(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    patch.setattr(builder, "cast_impl", cast_impl)
    patch.setattr(builder, "create_dot", lambda s, a, b, *r: dot(s, widened(a), widened(b), *r))
    patch.setattr(
        builder, "get_bf16", lambda s, v: cast_impl(s, s.get_fp32(v), tl.bfloat16), raising=False
    )


@contextlib.contextmanager
def interpreting(patch):
    from triton.runtime import interpreter as module

    interpreter, builder = Interpreter(), module.InterpreterBuilder
    patch.setattr(launching, "load", lambda variants, device: None)
    patch.setattr(launching, "bind", interpreter.bind)
    for name, mask_at in [("create_masked_load", 0), ("create_masked_store", 1)]:
        patch.setattr(builder, name, interpreter.checking(getattr(builder, name), mask_at))
    _teach_bfloat16(patch, module)
    yield interpreter
