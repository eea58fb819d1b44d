"""Reads a model in the files that transformers saves, and puts its weights on a device."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

import hybrid as hy

from .model import Config, Layer, Matrix, Weights

DTYPES: dict[str, Any] = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
_STORED = "BF16", "F16", "F32", "F64"
_SUPPORTED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}
_LONGEST_CONTEXT, _LARGEST_HEAD, _MOST_LAYERS = 2**24, 256, 1024  # float32 counts positions exactly up to the first


class ModelError(Exception):
    """A model cannot be fetched or read, is not one that this program implements, or cannot take the prompt."""


def find(model: str) -> Path:
    """The folder of that name, or else the model of that name on the Hugging Face Hub, in its cache."""
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise ModelError(f"{model} is neither a folder nor a name such as HuggingFaceTB/SmolLM2-135M-Instruct")
    from huggingface_hub import snapshot_download

    def download(*files: str) -> Path:
        try:
            return Path(snapshot_download(model, allow_patterns=list(files), ignore_patterns=["*/*"]))
        except Exception as error:  # they vary with the version, and with the HTTP client under it
            raise ModelError(f"{model} is no folder here, and cannot be downloaded: {error}") from None

    load_config(download("config.json"))  # a wrong architecture should fail before the large files
    return download("*.json", "*.jinja", "model*.safetensors")


def existing(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise ModelError(f"{folder} has no {name}. A model needs config.json, tokenizer.json and safetensors weights")
    return folder / name


def read_json(path: Path) -> dict[str, Any]:
    """Nothing, if there is no such file."""
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return settings


def _number(settings: dict[str, Any], key: str, default: Any = None, *, whole: bool = True, most: float = 2**31) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if type(value) not in ((int,) if whole else (int, float)) or not 0 < value <= most:
        kind = "an integer" if whole else "a number"
        raise ModelError(f"in config.json, {key} must be {kind} above 0 and up to {most:,}, not {value!r}")
    return value


def frequencies(settings: dict[str, Any], head_size: int) -> tuple[float, ...]:
    """Those of the rotary embeddings. From version 5, transformers keeps all their settings in `rope_parameters`."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ModelError(f"in config.json, the rotary embeddings' settings must be an object, not {given!r}")
    rope = {key: settings.get(key) for key in ("rope_theta", "partial_rotary_factor")} | given
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3") or rope["partial_rotary_factor"] not in (None, 1):
        raise ModelError(
            f"config.json asks for the rotary embeddings {rope}. This program turns whole heads, and implements the "
            "types 'default', 'linear' and 'llama3'"
        )

    def number(key: str, default: float | None = None) -> float:
        return float(_number(rope, key, default, whole=False, most=2**60))

    turns = number("rope_theta", 10_000) ** (-np.arange(0, head_size, 2) / head_size)
    unscaled = np.full(len(turns), float(kind == "default"))
    if kind == "llama3":  # slow pairs are slowed, fast ones are kept, and those between are mixed
        cycles = number("original_max_position_embeddings") * turns / (2 * math.pi)
        unscaled = np.interp(cycles, [number("low_freq_factor"), number("high_freq_factor")], [0, 1])
    return tuple((turns * (unscaled + (1 - unscaled) / number("factor", 1))).tolist())


def load_config(folder: Path) -> Config:
    path = existing(folder, "config.json")
    settings = _SUPPORTED | read_json(path)
    for key, value in ({"model_type": "llama"} | _SUPPORTED).items():
        if settings.get(key) != value:
            raise ModelError(f"{path} has {key}={settings.get(key)!r}, and this program implements only {value!r}")
    hidden, heads, vocabulary = (_number(settings, key) for key in ("hidden_size", "num_attention_heads", "vocab_size"))
    kv_heads = _number(settings, "num_key_value_heads", heads)
    head_size = _number(settings, "head_dim", hidden // heads, most=_LARGEST_HEAD)
    if heads % kv_heads or head_size % 2:
        raise ModelError(f"{path}: num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    ends = read_json(folder / "generation_config.json").get("eos_token_id", settings.get("eos_token_id"))
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if not all(type(token) is int for token in ends):
        raise ModelError(f"{folder}: eos_token_id must be an integer or a list of them, not {ends!r}")
    return Config(
        vocabulary=vocabulary,
        hidden=hidden,
        intermediate=_number(settings, "intermediate_size"),
        layers=_number(settings, "num_hidden_layers", most=_MOST_LAYERS),
        heads=heads,
        kv_heads=kv_heads,
        frequencies=frequencies(settings, head_size),
        context=_number(settings, "max_position_embeddings", 2048, most=_LONGEST_CONTEXT),
        epsilon=float(_number(settings, "rms_norm_eps", 1e-6, whole=False, most=1)),
        tied=bool(settings.get("tie_word_embeddings")),
        end_tokens=tuple(token for token in ends if 0 <= token < vocabulary),
    )


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The tensors that `pack` reads, under the names that transformers' LlamaForCausalLM gives them."""
    hidden, wide = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    found = {"model.embed_tokens": (config.vocabulary, hidden), "model.norm": (hidden,)}
    found |= {f"model.layers.{n}.{part}": shape for n in range(config.layers) for part, shape in layer.items()}
    found |= {} if config.tied else {"lm_head": (config.vocabulary, hidden)}
    return {f"{name}.weight": shape for name, shape in found.items()}


def quantize(matrix: Any, values: Any, scales: Any) -> None:
    """Each row is scaled so that its largest magnitude is 127."""
    rows, columns = matrix.shape
    for i in hy.parallel(rows):
        peak = np.float32(0)
        for j in hy.parallel(columns):
            peak = np.maximum(peak, abs(np.float32(matrix[i, j])))
        scales[i] = scale = peak / 127
        for j in hy.parallel(columns):
            values[i, j] = np.rint(np.float32(matrix[i, j]) / scale) if scale > 0 else 0


def pack(
    config: Config, read: Callable[[str], NDArray[Any]], dtype: DTypeLike, *, int8: bool = False, device: Any = None
) -> Weights:
    """`read` gives a tensor of `shapes`. The host holds only a few at a time."""

    @hy.pipeline(device=device)
    def quantizing(*arrays: Any) -> hy.TaskGraph:
        return hy.TaskGraph("quantize").task("quantize", quantize, *arrays)

    def dense(array: NDArray[Any]) -> hy.Array:
        with np.errstate(over="ignore"):  # the logits will show it
            return hy.asarray(array.astype(dtype, copy=False), device=device)

    def matrix(array: NDArray[Any]) -> Matrix:
        if not int8:
            return Matrix(dense(array))
        made = Matrix(hy.empty(array.shape, np.int8, device=device), hy.empty(len(array), np.float32, device=device))
        quantizing(hy.asarray(array, device=device), *made)
        return made

    def layer(n: int) -> Layer:
        def part(name: str) -> NDArray[Any]:
            return read(f"model.layers.{n}.{name}.weight")

        heads = np.concatenate([part(f"self_attn.{name}_proj") for name in "qkv"])
        halves = heads.reshape(-1, 2, config.head_size // 2, config.hidden)
        return Layer(
            attention_gain=dense(part("input_layernorm")),
            real=matrix(halves[:, 0].reshape(-1, config.hidden)),
            imaginary=matrix(halves[:, 1].reshape(-1, config.hidden)),
            output=matrix(part("self_attn.o_proj")),
            feed_forward_gain=dense(part("post_attention_layernorm")),
            gate=matrix(part("mlp.gate_proj")),
            up=matrix(part("mlp.up_proj")),
            down=matrix(part("mlp.down_proj")),
        )

    try:
        embedding = matrix(read("model.embed_tokens.weight"))
        unembedding = embedding if config.tied else matrix(read("lm_head.weight"))
        return Weights(embedding, [*map(layer, range(config.layers))], dense(read("model.norm.weight")), unembedding)
    finally:
        quantizing.close()


def open_tensors(folder: Path, config: Config) -> Callable[[str], NDArray[Any]]:
    """What `pack` reads from. Every file's header is checked first."""
    from safetensors import SafetensorError, safe_open

    index, names = folder / "model.safetensors.index.json", ["model.safetensors"]
    if index.exists() and not (folder / names[0]).exists():
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(p, str) and Path(p).name == p for p in places.values()):
            raise ModelError(f"{index} must have a weight_map from tensors to files in its own folder")
        names = sorted(set(places.values()))
    files: dict[str, tuple[Path, Any]] = {}
    for path in (existing(folder, name) for name in names):
        try:
            file = safe_open(path, framework="numpy")
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{path} is damaged, or cannot be read ({error}). Fetch it again") from None
        files |= dict.fromkeys(file.keys(), (path, file))
    wanted, head, embedding = shapes(config), "lm_head.weight", "model.embed_tokens.weight"
    wanted |= {head: wanted[embedding]} if head in files else {}
    if extra := [name for name in files if name not in wanted and not name.endswith("rotary_emb.inv_freq")]:
        raise ModelError(f"the weights in {folder} have {min(extra)}, which the model of config.json has no place for")
    for name, shape in wanted.items():
        if name not in files:
            raise ModelError(f"the weights in {folder} have no tensor {name}, which config.json implies")
        path, tensor = files[name][0], files[name][1].get_slice(name)
        if tuple(tensor.get_shape()) != shape:
            raise ModelError(f"{path}: {name} has the shape {tensor.get_shape()}, but config.json implies {[*shape]}")
        if tensor.get_dtype() not in _STORED:
            raise ModelError(f"{path}: {name} is {tensor.get_dtype()}, and this program reads {', '.join(_STORED)}")

    def read(name: str) -> NDArray[Any]:
        return files[name][1].get_tensor(name)

    if config.tied and head in files and not np.array_equal(read(head), read(embedding)):
        raise ModelError(
            f"{folder}: {head} differs from the embedding. Set tie_word_embeddings to false in config.json"
        )
    return read
