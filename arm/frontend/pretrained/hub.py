"""Loads a model by its name on the hub, or from its folder, with what turns text, sound or images into its inputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from arm.base.errors import ArmError, InputError
from arm.frontend.arrays import first_line
from arm.frontend.files import HUB_PREFIX, MAX_MODEL_BYTES
from arm.frontend.model import Model
from arm.frontend.models import as_model
from arm.frontend.pretrained import language, speech
from arm.frontend.pretrained.cache import POSITION
from arm.frontend.pretrained.processor import Processor, transformers
from arm.frontend.task import Task
from arm.frontend.torch_source import TorchSource
from arm.frontend.trace_recorder import Keep
from arm.ir.passes import Progress
from arm.ir.program import Program
from arm.ir.sqnr import sqnr_db

DEFAULT_CONTEXT = 128
_SAME_DB = 60.0


@dataclass(kw_only=True)
class Generator(TorchSource):
    """A model that gives a token at a time."""

    processor: Processor
    context: int
    make_task: Callable[[Any, Any, Progress], Task]

    def task(self, calibration: Any, test: Any, progress: Progress) -> Task:
        return self.make_task(calibration, test, progress)

    def trace(self, keep: Keep, warn: Callable[[str], None]) -> Program:
        program = super().trace(keep, warn)
        program.states[POSITION] = replace(program.states[POSITION], limit=self.context)
        return program


def load_pretrained(name: str, example: Any, context: int | None) -> TorchSource:
    library, path = transformers(), name.removeprefix(HUB_PREFIX)
    with _loading(name):
        config = library.AutoConfig.from_pretrained(path, trust_remote_code=False)
    load = partial(_load, name, config)
    if config.model_type == "whisper":
        return _whisper(name, load(library.WhisperForConditionalGeneration), _context(config, context))
    if config.is_encoder_decoder:
        raise InputError(f"{name}: of the models with an encoder and a decoder, only Whisper can be compiled.")
    architectures = library.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if architectures.get(config.model_type) in (config.architectures or ()):
        return _language_model(name, load(library.AutoModelForCausalLM), _context(config, context))
    raise NotImplementedError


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
    if missing := sorted(loaded["missing_keys"]):
        raise InputError(f"{name}: it has no weights for {missing[0]}, which would be random. Save the whole model.")
    return model.eval().requires_grad_(False)


def _context(config: Any, asked: int | None) -> int:
    most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if asked and most and asked > most:
        raise InputError(f"--context {asked} is more than the {most} tokens that the model takes.")
    return asked or min(DEFAULT_CONTEXT, most or DEFAULT_CONTEXT)


def _models(name: str, methods: Mapping[str, tuple[Any, Any]]) -> dict[str, Model]:
    return {method: as_model(name, *pair) for method, pair in methods.items()}


def _whisper(name: str, model: Any, context: int) -> Generator:
    with _loading(name):
        tools = transformers().AutoProcessor.from_pretrained(name.removeprefix(HUB_PREFIX), trust_remote_code=False)
        processor = Processor(tools, rules=speech.Rules.of(model.generation_config))
    models = _models(name, speech.methods_of(model, tools.feature_extractor, context))
    make_task = partial(speech.SpeechTask, model, tools, context)
    return Generator(models, processor=processor, context=context, make_task=make_task)


def _language_model(name: str, model: Any, context: int) -> Generator:
    with _loading(name):
        tokenizer = transformers().AutoTokenizer.from_pretrained(name.removeprefix(HUB_PREFIX), trust_remote_code=False)
        prefix = language.prefix_of(tokenizer)
    try:
        models = _models(name, language.methods_of(model, prefix, context))
        _check_cache(model, models, prefix)
    except Exception as error:
        cause = f"{type(model).__name__} does not run on a cache of a fixed size ({first_line(error)})"
        raise InputError(f"{name}: {cause}. Its layers must use the attention interface of transformers.") from error
    ends = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
    make_task = partial(language.LanguageTask, model, tokenizer, context)
    return Generator(models, processor=Processor(tokenizer, prefix, ends), context=context, make_task=make_task)


def _check_cache(model: Any, models: Mapping[str, Model], prefix: list[int]) -> None:
    """An architecture may have state or biases that the attention function never sees."""
    tokens = [model.config.vocab_size * at // 7 for at in range(1, 7)]
    calls = [*language.prefill_calls(tokens[:-1], language.PREFILL_TOKENS), *language.decode_calls(tokens[-1:])]
    with models["decode"].evaluating():
        actual = torch.cat([models[method](inputs)[0] for method, inputs in calls], 1)
        expected = model(torch.tensor([prefix + tokens]), use_cache=False).logits[:, -2:]
    if sqnr_db([expected], [actual]) < _SAME_DB:
        raise ValueError("its logits change")
