"""A checkpoint that is ready for requests. The library, the command and the server each wrap one."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from tenon import _native
from tenon._checkpoint.adapter_folder import AdapterFolder
from tenon._checkpoint.generation_config import Caller, GenerationDefaults
from tenon._checkpoint.hub import find_adapter, find_model, is_adapter
from tenon._engine.adapters import Adapters
from tenon._engine.engine import Engine
from tenon._engine.frontend import Frontend
from tenon._options import EngineOptions, FilePath
from tenon._providers.plugins import PluginPath, load_plugins_for_model
from tenon._ranks.processes import take_share_of_machine
from tenon._text.printable import make_record_printable
from tenon._text.tokenizer import Tokenizer

_SECONDS_BEFORE_PROGRESS = 1.0
_KEPT_ADAPTERS = 16

_log = logging.getLogger("tenon")
_log.addFilter(make_record_printable)  # Warnings quote the checkpoint.


class LoadedModel:
    """`frontend` makes requests, and `engine` runs them."""

    def __init__(self, model: FilePath, options: EngineOptions, *, caller: Caller) -> None:
        native = options.to_native()
        native.on_warning = _log.warning
        is_rank = native.tensor_parallel_size > 1 and _native.launched_rank() is not None
        if is_rank:
            take_share_of_machine()
        plugins = options.plugin_paths()
        load_plugins_for_model(plugins, options.ops)

        has_text = not options.skip_tokenizer_init
        find = partial(
            find_model, download_dir=options.download_dir, token=options.hf_token, hf_overrides=native.hf_overrides
        )
        find_whole = partial(find, weights=options.load_format != "dummy", tokenizer=has_text)
        text_folder = folder = find_whole(model, revision=options.revision)
        if adapter := AdapterFolder.read(folder) if is_adapter(folder) else None:
            folder = adapter.find_base(find_whole)
            text_folder = adapter.path if adapter.has_tokenizer else folder
            native.enable_lora, native.max_lora_rank = True, max(native.max_lora_rank, adapter.rank)
        native.model = folder
        config = _native.check_config(folder, native.hf_overrides, native.tensor_parallel_size)
        if is_rank and _native.follow(native):
            raise SystemExit(0)  # The rest of the program is rank 0's.

        if options.tokenizer is not None and options.tokenizer != model:
            text_folder = find(options.tokenizer, weights=False, tokenizer=True)
        templates = adapter.templates() if has_text and adapter and text_folder == folder else None
        tokenizer = Tokenizer(text_folder, model=folder, templates=templates) if has_text else None
        if (drafter := native.speculative_config.model) is not None:
            native.speculative_config.model = _find_drafter(os.fspath(drafter), options, tokenizer)
        defaults = GenerationDefaults(
            folder,
            config.vocab_size,
            caller,
            source=options.generation_config,
            overrides=options.override_generation_config,
        )
        tokenizer_ends = [tokenizer.eos_token_id] if tokenizer and tokenizer.eos_token_id is not None else []
        native.extra_eos_token_ids = tokenizer_ends + defaults.extra_end_tokens
        self.engine = _start_engine(native, plugins)
        defaults.report_unapplied(self.engine.max_model_len, has_tokenizer=has_text)
        adapters = Adapters(
            self.engine,
            partial(find_adapter, download_dir=options.download_dir, token=options.hf_token),
            capacity=options.max_cpu_loras or max(_KEPT_ADAPTERS, native.max_loras),
        )
        if adapter:
            adapters.default = self.engine.load_adapter(adapter.path)
        self.frontend = Frontend(self.engine, tokenizer, defaults, adapters, draws_afresh=options.seed is None)


def _find_drafter(name: str, options: EngineOptions, tokenizer: Tokenizer | None) -> Path:
    """The engine compares the sizes of the vocabularies, and this their tokens, where both models come with them."""
    folder = find_model(
        name,
        weights=options.load_format != "dummy",
        tokenizer=False,
        download_dir=options.download_dir,
        token=options.hf_token,
    )
    if tokenizer and (folder / "tokenizer.json").is_file() and (token := tokenizer.first_conflict(Tokenizer(folder))):
        raise ValueError(f"speculative_config: the drafter {name} has another id than the target for {token!r:.80}")
    return folder


def _start_engine(options: _native.EngineOptions, plugins: Sequence[PluginPath]) -> Engine:
    # A bar only on a terminal, and only once the load has proved slow.
    with tqdm(desc="Loading", unit="B", unit_scale=True, delay=_SECONDS_BEFORE_PROGRESS, disable=None) as bar:

        def show(loaded_bytes: int, total_bytes: int) -> None:
            bar.total = total_bytes
            bar.update(loaded_bytes - bar.n)

        options.on_load_progress = show
        return Engine(options, plugins)
