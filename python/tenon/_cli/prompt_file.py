"""`tenon generate --input`: a request on each line of a file, and a result on each line of the output."""

import codecs
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tenon._cli.prompting import Prompter
from tenon._cli.terminal import log, write
from tenon._files import parse_json
from tenon._llm import LLM
from tenon._outputs import CompletionOutput, Logprob, RequestOutput
from tenon._request import Request
from tenon._sampling import SamplingParams

_PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids")


def read_lines(name: str) -> list[bytes]:
    """Undecoded, so that a bad byte costs only its line."""
    try:
        content = (sys.stdin.buffer.read() if sys.stdin else b"") if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise ValueError(f"--input {name} cannot be read: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell saves it.
        content = content.decode("utf-16", "surrogatepass").encode("utf-8", "surrogatepass")
    return content.splitlines()


def answer_lines(llm: LLM, lines: list[bytes], prompter: Prompter, params: SamplingParams, *, show_bar: bool) -> None:
    """Raises ValueError at the end if any line was bad."""
    requests: list[Request] = []
    labels: list[dict[str, Any]] = []
    num_bad = 0
    for number, line in enumerate(lines, 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                fields = parse_json(text, "it")
                label = {"line": number} | ({"id": fields.pop("id")} if "id" in fields else {})
                requests.append(_prepare(llm, fields, prompter, params))
                labels.append(label)
        except ValueError as error:
            log.error("line %d: %s", number, error)
            num_bad += 1

    unfinished: dict[int, RequestOutput] = {}
    with (
        llm._engine.submit(requests) as stream,
        tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not show_bar) as bar,
    ):
        for update in stream:
            place = update.request_index
            result = unfinished.pop(place, None) or requests[place].empty_result()
            update.add_to(result)
            if not result.finished:
                unfinished[place] = result
                continue
            if sys.stdout.isatty():
                bar.clear()
            for answer in result.outputs:
                write(json.dumps(labels[place] | result_fields(result, answer)) + "\n")
            bar.update()
    if num_bad:
        raise ValueError(f"{num_bad} of {num_bad + len(requests)} lines were bad, and have no result")


def _prepare(llm: LLM, fields: dict[str, Any], prompter: Prompter, params: SamplingParams) -> Request:
    # A table that is saved as JSON has null for an empty cell, and then writes that column's whole numbers as 3.0.
    fields = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in fields.items()
        if value is not None
    }
    given = [key for key in _PROMPT_KEYS if key in fields]
    if len(given) != 1:
        raise ValueError(f"it must have exactly one of {', '.join(_PROMPT_KEYS)}")
    value = fields.pop(given[0])
    if unknown := sorted(fields.keys() - {field.name for field in dataclasses.fields(params)}):
        raise ValueError(f"{', '.join(unknown)}: not id, nor a field of SamplingParams")
    if given == ["messages"]:
        prompt = prompter.from_messages(value)
    elif given == ["prompt"] and isinstance(value, str):
        prompt = prompter.from_text(value)
    else:
        prompt = {given[0]: value}
    return llm._frontend.prepare(prompt, dataclasses.replace(params, **fields))


def result_fields(result: RequestOutput, answer: CompletionOutput) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "prompt_token_ids": result.prompt_token_ids,
        "finish_reason": answer.finish_reason,
    }
    if len(result.outputs) > 1:
        fields["index"] = answer.index
    for name, positions in (("logprobs", answer.logprobs), ("prompt_logprobs", result.prompt_logprobs)):
        if positions is not None:
            fields[name] = [_values(entries) if entries else None for entries in positions]
    return fields


def _values(entries: dict[int, Logprob]) -> dict[int, float]:
    return {token: entry.logprob for token, entry in entries.items()}
