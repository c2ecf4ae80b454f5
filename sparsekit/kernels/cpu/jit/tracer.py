"""Write LLVM code with ordinary Python operators.

A function decorated with `@tile` runs once, while numba compiles its caller. Its arguments are
`Value`s, and each operation on them emits an instruction. So a Python `range` unrolls, a Python
list is a set of registers, and `control.py` has the loops and branches that remain.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

CACHE_LINE = 64
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    return _builder.get()


def constant(kind: ir.Type, number: Any) -> ir.Value:
    """`number` as a `kind`, repeated in each lane if that is a vector."""
    if isinstance(kind, ir.VectorType):
        return ir.Constant(kind, [number] * kind.count)
    return ir.Constant(kind, number)


def _holds_integers(value: ir.Value) -> bool:
    return isinstance(getattr(value.type, "element", value.type), ir.IntType)


def _operator(on_integers: str, on_floats: str | None = None) -> Callable[[Any, Any], "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        left = self.llvm
        right = raw(other, left.type)
        if _holds_integers(left):
            return Value(getattr(builder(), on_integers)(left, right))
        assert on_floats is not None
        # "contract" lets `total += a * b` become one fused multiply-add, and changes nothing else.
        return Value(getattr(builder(), on_floats)(left, right, flags=("contract",)))

    return apply


def _comparison(symbol: str) -> Callable[[Any, Any], "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        left = self.llvm
        compare = builder().icmp_signed if _holds_integers(left) else builder().fcmp_ordered
        return Value(compare(symbol, left, raw(other, left.type)))

    return apply


class Value:
    """A number or a vector of numbers. Scalar integers are 64 bits wide."""

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    @property
    def llvm(self) -> ir.Value:
        return self._value

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __floordiv__ = _operator("sdiv")
    __truediv__ = _operator("sdiv", "fdiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known while compiling: use when() or choose()")

    def view(self, kind: ir.Type) -> "Value":
        """The same bits as another type."""
        return Value(builder().bitcast(self.llvm, kind))


class Pointer(Value):
    """An address that counts in elements. Integers read through it are taken as unsigned."""

    def __init__(self, value: ir.Value, element: ir.Type) -> None:
        super().__init__(value)
        self.element = element

    def __add__(self, offset: Value | int) -> "Pointer":
        address = builder().gep(self.llvm, [raw(offset)], source_etype=self.element)
        return Pointer(address, self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        loaded = (self + offset).read(self.element)
        is_integer = isinstance(self.element, ir.IntType)
        return Value(builder().zext(loaded.llvm, I64)) if is_integer else loaded

    @property
    def exists(self) -> Value:
        return Value(builder().icmp_unsigned("!=", self.llvm, ir.Constant(self.llvm.type, None)))

    def to(self, element: ir.Type) -> "Pointer":
        """The same address, counting in other elements."""
        return Pointer(builder().bitcast(self.llvm, element.as_pointer()), element)

    def moved(self, distance: Value) -> "Pointer":
        """This address plus a number of bytes."""
        return (self.to(I8) + distance).to(self.element)

    def read(self, kind: ir.Type) -> Value:
        """Load any type from here, aligned or not."""
        return Value(builder().load(builder().bitcast(self.llvm, kind.as_pointer()), align=1))

    def bits(self, count: int) -> Value:
        """The `count` bits that start here, as an integer. Reads 1, 2, 4 or 8 bytes."""
        size = max(8, 1 << (count - 1).bit_length())
        return Value(builder().zext(self.read(ir.IntType(size)).llvm, I64)) & (1 << count) - 1

    def several(self, count: int, scale: int = 1) -> Iterator[Value]:
        """The next `count` integers, times `scale`. They share loads, which are the bottleneck."""
        size = self.element.width
        shared = min(count, 64 // size)
        for first in range(0, count, shared):
            word = (self + first).bits(shared * size)
            yield from (bit_field(word, i * size, size, scale) for i in range(shared))

    def by_twos(self, count: int) -> Iterator[Value]:
        """x86: the next `count` integers of 8 or 16 bits, in three instructions for each two.

        `several` takes four, but can scale them too.
        """
        size = self.element.width
        shared = min(count, 8) if size == 8 else 2
        for first in range(0, count, shared):
            word = (self + first).bits(shared * size)
            for _ in range(shared // 2):
                word = hidden(word, "r")
                yield from (word & (1 << size) - 1, word >> size & (1 << size) - 1)
                word = word >> 2 * size

    def write(self, value: Value) -> None:
        content = value.llvm
        builder().store(content, builder().bitcast(self.llvm, content.type.as_pointer()), align=1)

    def read_shared(self) -> Value:
        """Load an int64 that other threads increment."""
        return Value(builder().load_atomic(self.llvm, "monotonic", align=8))

    def increment_shared(self) -> Value:
        """Add one to an int64 atomically, and return what it held."""
        return Value(builder().atomic_rmw("add", self.llvm, I64(1), "monotonic"))

    def publish(self, amount: Value) -> Value:
        """Add to an int64, and return the sum. Whoever adds next sees all earlier writes."""
        return Value(builder().atomic_rmw("add", self.llvm, amount.llvm, "acq_rel")) + amount

    def prefetch(self, ahead: int = 0, size: int = CACHE_LINE, level: int = 1) -> None:
        """Start to load `size` bytes, from `ahead` bytes on, into the cache of this level.

        Level 0 is L1 alone: the outer caches keep what they hold. No address ever faults.
        """
        start, locality = self.to(I8), I32(4 - level if level else 0)
        for offset in range(ahead, ahead + size, CACHE_LINE):
            call("llvm.prefetch.p0", ir.VoidType(), (start + offset).llvm, I32(0), locality, I32(1))


class Variable(Value):
    """A value that changes from one trip of a `span` to the next. It lives in a register."""

    def __init__(self, initial: Value | int) -> None:
        self._slot = cgutils.alloca_once_value(builder(), raw(initial))

    @property
    def llvm(self) -> ir.Value:
        return builder().load(self._slot)

    def set(self, value: Value | int) -> None:
        builder().store(raw(value), self._slot)

    def __iadd__(self, step: Value | int) -> "Variable":  # type: ignore[misc]
        self.set(self + step)
        return self


def raw(value: Value | float, kind: ir.Type = I64) -> ir.Value:
    return value.llvm if isinstance(value, Value) else constant(kind, value)


def call(name: str, result: ir.Type, *args: ir.Value) -> Value:
    """Call an LLVM intrinsic."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return Value(builder().call(cgutils.get_or_insert_function(builder().module, kind, name), args))


def bit_field(word: Value, start: int, size: int, scale: int = 1) -> Value:
    """`size` bits of `word`, from bit `start` on, times `scale`."""
    shift = (scale & -scale).bit_length() - 1
    # A rotation needs no copy of `word`, and also multiplies by the even part of `scale`.
    turned = call("llvm.fshr.i64", I64, word.llvm, word.llvm, I64((start - shift) % 64))
    return (hidden(turned, "r") & ((1 << size) - 1 << shift)) * (scale >> shift)


def hidden(value: Value, register_class: str) -> Value:
    """The same value in a register, with its origin hidden from the optimiser. It costs nothing."""
    content = value.llvm
    kind = ir.FunctionType(content.type, [content.type])
    return Value(builder().asm(kind, "", f"={register_class},0", [content], side_effect=False))


def tile(function: Callable[..., Value | None]) -> Callable[..., Any]:
    """Make a traced function callable from numba code.

    It takes integers, pointers and named tuples of them, and may return an integer.
    """

    def generate(context: Any, emit: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        token = _builder.set(emit)
        try:
            result = function(*_wrap(context, signature.args[0], args[0]))
            return I64(0) if result is None else result.llvm
        finally:
            _builder.reset(token)

    def declare(_: Any, *args: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(args)), generate

    declare.__name__ = function.__name__
    return intrinsic(declare)


def _wrap(context: Any, kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, types.BaseTuple):
        members = cgutils.unpack_tuple(builder(), value)
        wrapped = [_wrap(context, *member) for member in zip(kind, members, strict=True)]
        return kind.instance_class(*wrapped) if isinstance(kind, types.BaseNamedTuple) else wrapped
    if isinstance(kind, types.CPointer):
        return Pointer(value, context.get_data_type(kind.dtype))
    return Value(value)
