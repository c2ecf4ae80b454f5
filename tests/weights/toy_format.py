"""All that a new format needs: a codec, a row in the table, and one backend.

It has 4-bit codes, with a scale for each 16 columns of a row. The scales follow the values' mean
size, so rounding a rounded weight would change it again.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from sparsekit.backends.contract import Backend, Layout, Stored
from sparsekit.weights.formats import Format
from sparsekit.weights.formats.quantized import Codec, QuantizedMatrix
from sparsekit.weights.matrix import DenseMatrix

GROUP = 16


class GroupScaled(Codec):
    def scales(self, matrix):
        values = matrix.to_dense().float().abs()
        return F.pad(values, (0, -matrix.shape[1] % GROUP)).unflatten(1, (-1, GROUP)).mean(2) / 2

    def encode(self, values, scales, rows, columns):
        return (values / scales[rows, columns // GROUP]).nan_to_num().round().clamp(-7, 7)

    def decode(self, codes, scales, rows, columns):
        return codes * scales[rows, columns // GROUP]

    def fault(self, codes, scales, shape, dtype):
        fits = scales.shape == (shape[0], -(-shape[1] // GROUP))
        return None if fits else "it needs a scale for each group"


TOY = Format("toy", "toy", 4, "float32", codec_class=f"{__name__}:GroupScaled")


@dataclass(frozen=True)
class Groups(Stored):
    codes: torch.Tensor
    scales: torch.Tensor
    dtype: torch.dtype

    @property
    def tensors(self):
        return self.codes, self.scales

    def to_dense(self):
        return QuantizedMatrix(TOY, DenseMatrix(self.codes), self.scales, self.dtype).to_dense()


class GroupLayout(Layout):
    name = "groups"
    is_dense = True

    def nbytes(self, problem):
        return problem.weights + problem.weights * 4 // GROUP

    def pack(self, source, problem, rows):
        return Groups(source.quantized.dense_codes, source.quantized.scales, problem.dtype)

    def assembled(self, tensors, metadata, problem):
        return Groups(*tensors, problem.dtype)


class ToyBackend(Backend):
    name = "toy"
    layout = GroupLayout()
    formats = (TOY,)

    def work(self, problem, rows):
        return {"call": 1.0, "products": problem.weights * rows}

    def bind(self, stored, problem, leading):
        return lambda x, bias: F.linear(x, stored.to_dense(), bias)
