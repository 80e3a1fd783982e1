"""The parts of a text-to-picture pipeline that transformers builds: tokenizers, text models and the safety checker."""

import hashlib
import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from denoised.errors import UserError
from denoised.model.checkpoints import weights
from denoised.model.checkpoints.configs import Config, read_json
from denoised.model.checkpoints.weight_files import Exists, weights_in
from denoised.model.networks.safety_checker import SafetyChecker
from denoised.model.networks.text_encoder import TextEncoder, TextModel

PARTS = {"tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2", "safety_checker"}
UNUSED_PARTS = {"feature_extractor", "image_encoder"}  # The first is always CLIP's; the second is for adapters.
SMALL_FILES = ["tokenizer/*", "tokenizer_2/*"]
SMALL_FILES += [f"{part}/*.json" for part in ("text_encoder", "text_encoder_2", "safety_checker")]

# By the suffix of a text encoder's folder: each class of model, with that of its tokenizer.
_CLASSES = {
    "": {"CLIPTextModel": "CLIPTokenizer", "T5EncoderModel": "T5Tokenizer"},
    "_2": {"CLIPTextModelWithProjection": "CLIPTokenizer"},
}
_SETTINGS_WITHOUT_WEIGHTS = ("num_attention_heads", "hidden_act", "dense_act_fn", "use_attention_mask")
_STEMS = {".safetensors": "model", ".bin": "pytorch_model"}
_LONGEST_PROMPT = 4096  # In tokens. A tokenizer with no limit of its own gives an enormous number.


class TextLayout(NamedTuple):
    home: Path
    encoder_files: dict[str, list[Path]]  # By the suffix of its folder.
    encoder_classes: dict[str, str]
    checker_files: list[Path]
    tokens: int
    blank_is_zeros: bool

    @property
    def files(self) -> list[Path]:
        return [*(file for files in self.encoder_files.values() for file in files), *self.checker_files]


def describe(home: Path, index: Config, parts: dict[str, str], checks_safety: bool, exists: Exists) -> TextLayout:
    """`parts` has the class of each that the pipeline's index names."""
    if "text_encoder" not in parts:
        raise UserError("it has no first text encoder: it is a refiner, which only finishes another model's pictures")
    classes = {suffix: parts[f"text_encoder{suffix}"] for suffix in _CLASSES if f"text_encoder{suffix}" in parts}
    for suffix, kind in classes.items():
        if kind not in _CLASSES[suffix]:
            raise UserError(f"its text_encoder{suffix} is a {kind}, and must be a {' or a '.join(_CLASSES[suffix])}")
    if not importlib.util.find_spec("transformers"):
        raise UserError("a text model needs transformers; install it with `pip install 'denoised[text]'`")
    tokens = read_json(home / "tokenizer/tokenizer_config.json").get("model_max_length")
    if not isinstance(tokens, int) or not 2 < tokens <= _LONGEST_PROMPT:
        raise UserError("its tokenizer_config.json needs a model_max_length: 77 for Stable Diffusion")
    for suffix in classes:
        if tokens > (
            positions := read_json(home / f"text_encoder{suffix}/config.json").get("max_position_embeddings", tokens)
        ):
            raise UserError(
                f"its tokenizer's model_max_length is {tokens}, and its text encoder takes only {positions}"
            )

    def files_of(part: str) -> list[Path]:
        if not (files := weights_in(home / part, exists, _STEMS)):
            raise UserError(f"{home / part} holds no weights")
        return files

    return TextLayout(
        home,
        {suffix: files_of(f"text_encoder{suffix}") for suffix in classes},
        classes,
        files_of("safety_checker") if checks_safety and "safety_checker" in parts else [],
        tokens,
        bool(index.get("force_zeros_for_empty_prompt", True)),
    )


def read_encoder(found: TextLayout) -> TextEncoder:
    import transformers

    models, digest = [], hashlib.sha256(repr((found.tokens, found.blank_is_zeros)).encode())
    for suffix, files in found.encoder_files.items():
        kind, tokenizer_folder = found.encoder_classes[suffix], found.home / f"tokenizer{suffix}"
        config_file, model_class = files[0].with_name("config.json"), getattr(transformers, kind)
        network = _filled(model_class(model_class.config_class.from_dict(read_json(config_file))), files)
        models.append(
            TextModel(_read_tokenizer(getattr(transformers, _CLASSES[suffix][kind]), tokenizer_folder), network)
        )
        digest.update(_digest_of(models[-1]))
    return TextEncoder(models, found.tokens, found.blank_is_zeros, digest.hexdigest())


def read_checker(found: TextLayout) -> SafetyChecker | None:
    import transformers

    if not found.checker_files:
        return None
    config: Any = transformers.CLIPConfig.from_dict(read_json(found.checker_files[0].with_name("config.json")))
    checker = SafetyChecker(transformers.CLIPVisionModel(config.vision_config), config.projection_dim)
    return _filled(checker, found.checker_files)


def _digest_of(model: TextModel) -> bytes:
    """Of what decides its output, whatever its files' formats."""
    settings = [getattr(model.network.config, name, None) for name in _SETTINGS_WITHOUT_WEIGHTS]
    vocabulary = sorted(model.tokenizer.get_vocab().items())
    digest = hashlib.sha256(repr((settings, vocabulary, model.tokenizer.pad_token_id)).encode())
    tensors = {str(_without_wrappers(name)): tensor for name, tensor in model.network.state_dict().items()}
    for content in weights.contents(tensors):
        digest.update(content)
    return digest.digest()


def _read_tokenizer(kind: Any, folder: Path) -> Any:
    """With no vocabulary in the folder, transformers would make an empty one."""
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "spiece.model")):
        raise UserError(f"{folder} holds no vocabulary")
    try:
        return kind.from_pretrained(folder, local_files_only=True)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"{folder} cannot be read as a {kind.__name__} ({error})") from error


def _filled(network: Any, files: list[Path]) -> Any:
    """transformers itself would fill a missing weight with noise, and only warn."""
    return weights.fill(network, weights.StoredTensors(files, _without_wrappers))


def _without_wrappers(name: str) -> str | None:
    """Versions of transformers nest CLIP differently, and some stored a buffer. T5 has one weight under two names."""
    if name == "encoder.embed_tokens.weight":
        return "shared.weight"
    return None if name.endswith("position_ids") else name.replace("text_model.", "").replace("vision_model.", "")
