"""Loads a model by its name on the hub, or from its folder, with what turns text, sound or images into its inputs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from arm.base.errors import ArmError, InputError
from arm.frontend.arrays import first_line, read_tensors
from arm.frontend.files import HUB_PREFIX, MAX_MODEL_BYTES, ImageFormat
from arm.frontend.model import Model
from arm.frontend.models import as_model
from arm.frontend.pretrained import encoders, language, speech
from arm.frontend.pretrained.cache import POSITION
from arm.frontend.pretrained.processor import Kind, Processor, load_tools, transformers
from arm.frontend.samples import Samples
from arm.frontend.signature import arrays_in
from arm.frontend.sounds import read_mono
from arm.frontend.task import Task
from arm.frontend.torch_source import TorchSource
from arm.frontend.trace_recorder import Keep
from arm.ir.passes import Progress
from arm.ir.program import Program
from arm.ir.sqnr import sqnr_db

DEFAULT_CONTEXT = 128
_SAME_DB = 60.0
_UNUSED = ("pooler.", "wav2vec2.masked_spec_embed", "masked_spec_embed")  # Only training needs the last two.


@dataclass(kw_only=True)
class Pretrained(TorchSource):
    processor: Processor


@dataclass(kw_only=True)
class _Generator(Pretrained):
    """A model that gives a token at a time."""

    context: int
    make_task: Callable[[Any, Any, Progress], Task]

    def task(self, calibration: Any, test: Any, progress: Progress) -> Task:
        return self.make_task(calibration, test, progress)

    def trace(self, keep: Keep, warn: Callable[[str], None]) -> Program:
        program = super().trace(keep, warn)
        program.states[POSITION] = replace(program.states[POSITION], limit=self.context)
        return program


@dataclass(kw_only=True)
class _Encoder(Pretrained):
    classes: dict[str, int]  # If it has one for each input.

    @property
    def classifies(self) -> bool:
        return bool(self.classes)

    def samples(self, data: Any, method: str, images: ImageFormat, what: str) -> Samples:
        if not encoders.is_for(self.processor, data):
            return super().samples(data, method, images, what)
        items = encoders.Items(self.processor, data, what, self.classes if what == "test_data" else {})
        samples = super().samples(items, method, images, what)
        samples.notes += items.notes
        return samples


def load_pretrained(name: str, example: Any, context: int | None) -> Pretrained:
    """`example` is an encoder's input, or a file with one."""
    library = transformers()
    with _loading(name):
        config = library.AutoConfig.from_pretrained(name.removeprefix(HUB_PREFIX), trust_remote_code=False)
    architecture, load = next(iter(config.architectures or ()), ""), partial(_load, name, config)
    if architecture == "WhisperForConditionalGeneration":
        return _whisper(name, load(getattr(library, architecture)), _context(config, context))
    if config.is_encoder_decoder:
        raise InputError(f"{name}: of the models with an encoder and a decoder, only Whisper can be compiled.")
    if architecture in library.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return _language_model(name, load(library.AutoModelForCausalLM), _context(config, context))
    only_trains = architecture.endswith(("MaskedLM", "PreTraining"))  # Nobody deploys those heads.
    model = load(library.AutoModel if only_trains else getattr(library, architecture, library.AutoModel))
    return _encoder(name, model, example, context)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except ArmError:
        raise
    except Exception as error:
        fix = "Check the name, and that the hub can be reached." if name.startswith(HUB_PREFIX) else "Save it again."
        raise InputError(f"{name}: it does not load ({first_line(error)}). {fix}") from error


def _load(name: str, config: Any, kind: Any) -> Any:
    with _loading(name):
        with torch.device("meta"):
            outline = (getattr(kind, "from_config", None) or kind)(config)
        if (count := outline.num_parameters()) > MAX_MODEL_BYTES // 4:
            raise InputError(f"{name}: it has {count:,} weights, over the limit of {MAX_MODEL_BYTES // 4:,}.")
        options = {"dtype": torch.float32, "trust_remote_code": False, "output_loading_info": True}
        model, loaded = kind.from_pretrained(name.removeprefix(HUB_PREFIX), **options)
    if any(key.startswith("pooler.") for key in loaded["missing_keys"]):  # It was trained without one.
        model.pooler = None
    if missing := sorted(key for key in loaded["missing_keys"] if not key.startswith(_UNUSED)):
        raise InputError(f"{name}: it has no weights for {missing[0]}, which would be random. Save the whole model.")
    return model.eval().requires_grad_(False)


def _context(config: Any, asked: int | None) -> int:
    most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if asked and most and asked > most:
        raise InputError(f"--context {asked} is more than the {most} tokens that the model takes.")
    return asked or min(DEFAULT_CONTEXT, most or DEFAULT_CONTEXT)


def _models(name: str, methods: Mapping[str, tuple[Any, Any]]) -> dict[str, Model]:
    return {method: as_model(name, *pair) for method, pair in methods.items()}


def _tools(name: str, kind: Kind) -> Any:
    with _loading(name):
        return load_tools(kind, name.removeprefix(HUB_PREFIX))


def _encoder(name: str, model: Any, example: Any, context: int | None) -> _Encoder:
    if not (kind := encoders.KINDS.get(model.main_input_name)):
        raise InputError(f"{name}: it takes {model.main_input_name}, which is not text, an image or sound.")
    if context and kind != "text":
        raise InputError(f"--context is for a model of text, and {name} takes {kind}. Leave it out.")
    processor = Processor(tools := _tools(name, kind), kind, _context(model.config, context) if kind == "text" else 0)
    if kind == "text" and tools.pad_token is None:
        raise InputError(f"{name}: its tokenizer cannot pad a text. Set its pad_token, and save it again.")
    is_file = encoders.is_for(processor, example)
    if kind == "sound":
        rate = tools.sampling_rate
        length = len(read_mono(Path(example), rate)) if is_file else encoders.DEFAULT_SECONDS * rate
        processor = replace(processor, length=length)
    if is_file or example is None:
        example = next(encoders.inputs_of(processor, Path(example))) if is_file else encoders.stand_in(processor)
    elif isinstance(example, str | os.PathLike):
        example = read_tensors(Path(example))
    if kind != "image" and not is_file:  # Files must come to the size of the tensors that were given.
        shape = arrays_in(example)[0].shape
        processor = replace(processor, length=shape[-1]) if len(shape) == 2 else processor
    if kind == "text":
        _check_length(name, model, processor)
    has_classes = type(model).__name__.endswith(
        ("SequenceClassification", "ImageClassification", "AudioClassification")
    )
    labels = model.config.id2label if has_classes and model.config.num_labels > 1 else {}
    classes = {label.casefold(): number for number, label in labels.items()}
    return _Encoder({"forward": as_model(name, model, example)}, processor=processor, classes=classes)


def _check_length(name: str, model: Any, processor: Processor) -> None:
    """Some models keep a few of their positions for padding."""
    try:
        model(torch.full((1, processor.length), max(processor.tools.get_vocab().values())))
    except (IndexError, RuntimeError) as error:
        cause = f"it fails on a text of {processor.length} tokens ({first_line(error)})"
        raise InputError(f"{name}: {cause}. Give a smaller --context.") from error


def _whisper(name: str, model: Any, context: int) -> _Generator:
    with _loading(name):
        processor = Processor(_tools(name, "speech"), "speech", rules=asdict(speech.Rules.of(model.generation_config)))
    models = _models(name, speech.methods_of(model, processor.tools.feature_extractor, context))
    make_task = partial(speech.SpeechTask, model, processor.tools, context)
    return _Generator(models, processor=processor, context=context, make_task=make_task)


def _language_model(name: str, model: Any, context: int) -> _Generator:
    tokenizer = _tools(name, "language")
    with _loading(name):
        prefix = language.prefix_of(tokenizer)
    try:
        models = _models(name, language.methods_of(model, prefix, context))
        _check_cache(model, models, prefix, context - len(prefix))
    except Exception as error:
        cause = f"{type(model).__name__} does not run on a cache of a fixed size ({first_line(error)})"
        raise InputError(f"{name}: {cause}. Its layers must use the attention interface of transformers.") from error
    ends = torch.tensor([] if (end := model.generation_config.eos_token_id) is None else end).flatten().tolist()
    processor = Processor(tokenizer, "language", prefix=prefix, ends=ends)
    make_task = partial(language.LanguageTask, model, tokenizer, context)
    return _Generator(models, processor=processor, context=context, make_task=make_task)


def _check_cache(model: Any, models: Mapping[str, Model], prefix: list[int], room: int) -> None:
    """An architecture may have state, biases or masks that the attention function never sees."""
    tokens = [model.config.vocab_size * (at + 1) // (room + 1) for at in range(room)]
    calls = [*language.prefill_calls(tokens[:-1], language.PREFILL_TOKENS), *language.decode_calls(tokens[-1:])]
    with models["decode"].evaluating():
        actual = torch.cat([models[method](inputs)[0] for method, inputs in calls][-2:], 1)
        expected = model(torch.tensor([prefix + tokens]), use_cache=False, logits_to_keep=2).logits
    if sqnr_db([expected], [actual]) < _SAME_DB:
        raise ValueError("its logits change")
