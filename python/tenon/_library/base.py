"""What `LLM`, `AsyncLLM` and `LLMEngine` share."""

import importlib.util
import inspect
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from tenon._engine.dispatcher import CLOSED
from tenon._engine.engine import Engine
from tenon._engine.frontend import Frontend
from tenon._engine.loaded_model import LoadedModel
from tenon._library.engine_args import DEFAULT_OPTIONS, EngineArgs
from tenon._options import FilePath
from tenon._sampling import SamplingParams
from tenon._text.printable import printable_errors
from tenon._vllm_arguments import LACKING_METHODS, check_call_arguments

_Owner = TypeVar("_Owner", bound="ModelOwner")


class ModelOwner:
    def __init__(self, model: FilePath, **options: Any) -> None:
        if model is None:
            raise ValueError("model must name a folder, a GGUF file or a model on the hub, got None")
        with printable_errors():
            self._own(LoadedModel(model, EngineArgs(model, **options), caller="library"))

    def _own(self, loaded: LoadedModel) -> None:
        """Every way to make an object ends here, so a subclass sets up its own state here too."""
        self._loaded: LoadedModel | None = loaded

    @classmethod
    def from_engine_args(cls: type[_Owner], engine_args: EngineArgs, **unsupported: object) -> _Owner:
        check_call_arguments(f"{cls.__name__}.from_engine_args", unsupported)
        if not isinstance(engine_args, EngineArgs):
            raise ValueError(f"engine_args must be an EngineArgs, got {type(engine_args).__name__}")
        return cls(**vars(engine_args))

    @classmethod
    def _wrap(cls: type[_Owner], loaded: LoadedModel) -> _Owner:
        """For a model that is loaded already, such as the server's, which has other defaults for sampling."""
        owner = cls.__new__(cls)
        owner._own(loaded)
        return owner

    @property
    def deterministic(self) -> bool:
        """Whether a request gets the same bits whatever else runs."""
        return self._engine.deterministic

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer as a Transformers object, as in vLLM. Tenon itself does not use that."""
        if self._frontend.tokenizer is None:
            raise ValueError("get_tokenizer needs the tokenizer, but skip_tokenizer_init is set")
        if importlib.util.find_spec("transformers") is None:
            raise ValueError("get_tokenizer returns a Transformers tokenizer: pip install transformers")
        transformers = importlib.import_module("transformers")
        path = self._frontend.tokenizer.folder
        folder, file = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **file)
        if templates := self._frontend.tokenizer.replacing_templates:
            tokenizer.chat_template = templates["default"] if templates.keys() == {"default"} else dict(templates)
        return tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings of the checkpoint's generation_config.json."""
        return self._frontend.fill(self._unset_params(), prompt_length=1).clone()

    def _unset_params(self) -> SamplingParams:
        return SamplingParams(max_tokens=self._frontend.defaults.max_tokens or SamplingParams.max_tokens)

    @property
    def _model(self) -> LoadedModel:
        if (loaded := self._loaded) is None:
            raise RuntimeError(CLOSED)
        return loaded

    @property
    def _engine(self) -> Engine:
        return self._model.engine

    @property
    def _frontend(self) -> Frontend:
        return self._model.frontend

    if not TYPE_CHECKING:  # A type checker would take every name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            """An AttributeError, so that a program which probes with `hasattr` finds the method missing."""
            owner = type(self).__name__
            if reason := LACKING_METHODS.get(name):
                raise AttributeError(f"Tenon's {owner} does not support {name}: {reason}")
            raise AttributeError(f"Tenon's {owner} has no attribute {name!r}", name=name, obj=self)


def _list_options_in_signature() -> None:
    """For `help(LLM)` and completion."""
    signature = inspect.signature(ModelOwner.__init__)
    *leading, others = signature.parameters.values()
    named = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in vars(DEFAULT_OPTIONS).items()
    ]
    vars(ModelOwner.__init__)["__signature__"] = signature.replace(parameters=[*leading, *named, others])


_list_options_in_signature()
