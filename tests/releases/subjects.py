"""What each release is asked to store. Only the public API is used, so any release can run this."""

import scipy.sparse
import torch
from torch import nn

import sparsekit as sk

from ..helpers import geometric_layers

OPTIONS = {
    "rows": [2, 40],
    "backend": "numba_bitmask_gemm",
    "memory_budget": 0.75,
    "working_set": 12345,
}


class OwnLinear(nn.Linear):
    """A user's subclass, for which sparsekit makes a class that no pickle can name."""


def weight(n_out, n_in, seed=0):
    """Small integers, four fifths of them zero, so that every product is exact."""
    places = torch.arange(n_out * n_in).view(n_out, n_in) + seed
    return ((places % 7 - 3) * (places * places % 11 == 1)).float()


def inputs():
    return torch.arange(3 * 24.0).view(3, 24) % 5 - 2


def stock_model():
    """A subclass, a tie, a layer that stores (in, out), and a buffer outside the state_dict."""
    from transformers.pytorch_utils import Conv1D

    layers = [nn.Linear(24, 24), OwnLinear(24, 24), nn.Linear(24, 24, False), Conv1D(16, 24)]
    model = nn.Sequential(*layers)
    for seed, layer in enumerate(model):
        layer.weight.data = weight(*layer.weight.shape, seed)
        if layer.bias is not None:
            layer.bias.data = torch.arange(len(layer.bias)) % 3.0
    model[2].weight = model[0].weight
    model[1].weight.requires_grad_(False)
    model[0].weight.note = "set by the user"
    model.register_buffer("steps", torch.tensor([4, 5]), persistent=False)
    return model


def converted_model():
    return sk.convert(stock_model(), keep_pattern=True, **OPTIONS)


def prepared_weights():
    """One that is pickled as a dense tensor, and one as a sparse tensor."""
    return [
        sk.prepare(weight(16, 24), **OPTIONS),
        sk.prepare(weight(16, 24).bfloat16(), backend="numba_lists_gemv_deep"),
    ]


def stock_convolutions():
    """From 0.2.0 on: a convolution, and two layers for int8, of which one stores (in, out)."""
    from transformers.pytorch_utils import Conv1D

    model = nn.Sequential(nn.Conv2d(2, 6, 2), nn.Flatten(), nn.Linear(24, 24), Conv1D(16, 24))
    for seed, layer in enumerate([model[0], model[2], model[3]]):
        shape = layer.weight.shape
        layer.weight.data = weight(shape[0], shape[1:].numel(), seed).view(shape)
        layer.bias.data = torch.arange(len(layer.bias)) % 3.0
    return model


def rounded_model():
    model = sk.convert(stock_convolutions(), include="0", backend="numba_bitmask_gemm")
    return sk.convert(model, exclude="0", quantize="int8")


def prepared_matrices():
    """From 0.2.0 on: a sparse matrix, and a weight in int8."""
    return [sk.prepare(weight(16, 24).to_sparse()), sk.prepare(weight(16, 24), quantize="int8")]


def frozen_model():
    """From 0.3.0 on."""
    return sk.freeze(stock_convolutions().eval(), exclude="0", quantize="int8")


def listed_matrices():
    """From 0.3.0 on: stored zeros, other values, integers, and the layout for vectors."""
    a = scipy.sparse.csr_array(weight(16, 24).numpy())
    a.data[::5] = 0
    values = torch.arange(a.nnz, dtype=torch.float32)
    made = sk.prepare(a), sk.prepare(a.astype(int)), sk.prepare(a, backend="numba_slices")
    return [*made, made[0].with_values(values), made[0].T]


def graph_layer():
    """From 0.3.0 on."""
    layer = geometric_layers().SAGEConv(24, 16, bias=False)
    for seed, each in enumerate(layer.parameters()):
        each.data = weight(16, 24, seed)
    return sk.convert(layer)


def mixture():
    """From 0.2.0 on, for `save_pretrained`: int8 layers, a head once tied, and fused experts."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    config = transformers.MixtralConfig(**sizes, **heads, tie_word_embeddings=True)
    model = transformers.MixtralForCausalLM(config).eval()
    for seed, each in enumerate(each for each in model.parameters() if each.ndim > 1):
        each.data = weight(each.shape[0], each.shape[1:].numel(), seed).view(each.shape) / 10
    return sk.convert(model, quantize="int8", exclude="*.experts")
