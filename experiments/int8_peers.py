"""Other people's int8 runtimes. All are optional.

ONNX Runtime needs the packages `onnx` and `onnxruntime`, and OpenVINO needs `onnx`, `openvino` and
`nncf`. OpenVINO reports its use over the network, so run it without one, as under `unshare -n`.
llama.cpp needs the package `gguf`, and its programs on the PATH. They must be built for this CPU,
with `cmake -DGGML_NATIVE=ON`.
"""

import importlib.util
import json
import re
import shutil
import subprocess
from pathlib import Path

import llvmlite.binding
import torch
from torch import nn

from sparsekit.kernels.cpu.jit.target import host_target
from sparsekit.kernels.cpu.simd.int8 import byte_simd

# LLVM's names, and llama.cpp's.
INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avxvnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512vnni": "AVX512_VNNI",
    "amx-int8": "AMX_INT8",
    "dotprod": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def has_onnx_runtime() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


def has_llama_cpp() -> bool:
    return bool(importlib.util.find_spec("gguf") and shutil.which("llama-bench"))


def has_openvino() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "openvino", "nncf")))


class States(nn.Module):
    """An encoder as a function from tokens to their final states."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids, mask=None):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def exported(model: nn.Module, example, path: Path, is_dynamic: bool = False) -> list[str]:
    """Write it as ONNX, and return its inputs' names. `is_dynamic` frees the batch and length."""
    names = [f"x{i}" for i in range(len(example))]
    axes = {name: {0: "batch", 1: "length"} for name in names if is_dynamic}
    torch.onnx.export(
        model, tuple(example), path, input_names=names, dynamic_axes=axes, dynamo=False
    )
    return names


def openvino(model: nn.Module, batches, folder: Path, is_text: bool):
    """The model under OpenVINO: in int8, calibrated on these tuples of arguments; and in floats."""
    import nncf
    import openvino

    names = exported(model, batches[0], folder / "floats.onnx", is_dynamic=is_text)
    data = [{name: x.numpy() for name, x in zip(names, batch, strict=True)} for batch in batches]
    core, kind = openvino.Core(), nncf.ModelType.TRANSFORMER if is_text else None
    floats = core.read_model(folder / "floats.onnx")
    preset = nncf.QuantizationPreset.PERFORMANCE
    codes = nncf.quantize(
        floats.clone(), nncf.Dataset(data), model_type=kind, preset=preset, subset_size=len(data)
    )
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    settings["ENABLE_CPU_PINNING"] = False  # which would pin the others' calling thread too

    def runner(graph):
        request = core.compile_model(graph, "CPU", settings).create_infer_request()
        return lambda *given: torch.from_numpy(request.infer([x.numpy() for x in given])[0])

    return runner(codes), runner(floats)


def onnx_runtime(encoder: States, example, folder: Path, is_dynamic: bool = False):
    """The encoder under ONNX Runtime's dynamic int8, and its file's bytes."""
    import onnxruntime
    from onnxruntime import quantization

    floats, codes = folder / "floats.onnx", folder / "codes.onnx"
    names = exported(encoder, example, floats, is_dynamic)
    quantization.quantize_dynamic(
        floats,
        codes,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=not byte_simd(host_target()).has_vnni,  # or its sums saturate
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runner = onnxruntime.InferenceSession(codes, options)

    def call(*given):
        inputs = {name: x.numpy() for name, x in zip(names, given, strict=True)}
        return torch.from_numpy(runner.run(None, inputs)[0])

    return call, codes.stat().st_size


class LlamaCpp:
    """A model of the SmolLM family in one of llama.cpp's formats, run by its own programs."""

    def __init__(self, model, tokenizer, folder: Path, format: str = "Q8_0") -> None:
        self.folder, self.floats, self.codes = (
            folder,
            folder / "f32.gguf",
            folder / f"{format}.gguf",
        )
        _write_gguf(model, tokenizer, self.floats)
        _run("llama-quantize", self.floats, self.codes, format)
        self.nbytes = self.codes.stat().st_size
        self._check_instructions()

    def _check_instructions(self) -> None:
        """Refuse a build that lacks the host's vector instructions, as packaged ones may."""
        (self.folder / "text.txt").write_text("a few words " * 100, "utf-8")
        given = "-f", self.folder / "text.txt", "-c", 32, "--chunks", 1, "--verbose"
        done = _run("llama-perplexity", "-m", self.codes, *given)
        built = re.search(r"system_info:.*", done.stdout + done.stderr)
        host = llvmlite.binding.get_host_cpu_features()
        needed = [own for name, own in INSTRUCTIONS.items() if host.get(name)]
        if lacking := [name for name in needed if not (built and f" {name} = 1" in built[0])]:
            raise SystemExit(
                f"this llama.cpp was built without {', '.join(lacking)}, which this CPU has, so it "
                "is no fair peer; build it with `cmake -DGGML_NATIVE=ON`"
            )

    def seconds_for_a_token(self, prompt: int, tokens: int) -> float:
        return self._seconds_for_each("-p", 0, "-d", prompt, "-n", tokens)

    def seconds_for_a_prompt(self, prompt: int) -> float:
        warming = ["--no-warmup"] * (prompt > 1000)  # which would read it twice
        return prompt * self._seconds_for_each("-p", prompt, "-n", 0, *warming)

    def _seconds_for_each(self, *sizes) -> float:
        sizes += "-r", 1, "-t", torch.get_num_threads()
        (result,) = json.loads(_run("llama-bench", "-m", self.codes, *sizes, "-o", "json").stdout)
        return 1 / result["avg_ts"]

    def divergence(self, text: str, passage: int, passages: int) -> float:
        """The mean KL divergence from its own float32, over the second half of each passage."""
        (self.folder / "text.txt").write_text(text, "utf-8")
        given = "-f", self.folder / "text.txt", "-c", passage, "--chunks", passages
        given += "--kl-divergence-base", self.folder / "logits"
        _run("llama-perplexity", "-m", self.floats, *given)
        done = _run("llama-perplexity", "-m", self.codes, *given, "--kl-divergence")
        return float(re.search(r"Mean +KLD: +(\S+)", done.stdout + done.stderr)[1])


def _run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def _write_gguf(model, tokenizer, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    for name, weight in model.named_parameters():
        block, part = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.weight", name).groups()
        if part.endswith(("q_proj", "k_proj")):  # llama.cpp rotates neighbours, not halves
            halves = weight.view(-1, 2, config.head_dim // 2, weight.shape[1])
            weight = halves.transpose(1, 2).reshape(weight.shape)
        prefix = "" if block is None else f"blk.{block}."
        writer.add_tensor(f"{prefix}{GGUF_NAMES[part]}.weight", weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
