"""Streamed text and chat templates."""

import pytest
import tokenizers
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import CHAT_TEMPLATE, edit_json
from tenon._chat_template import ChatTemplate
from tenon._tokenizer import Detokenizer, Tokenizer

QUICK = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
MESSAGES = [{"role": "user", "content": "{{ 7 * 7 }} <b>é</b> {% raw %}"}]


def stream(tokenizer, prompt, ids):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=True)
    return [detokenizer.add([token], is_last=False) for token in ids] + [detokenizer.add([], is_last=True)]


@QUICK
@given(prompt=st.text(), answer=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd<")))
def test_streamed_pieces_are_whole_characters_and_join_to_the_text(checkpoint, prompt, answer):
    tokenizer = Tokenizer(checkpoint)
    pieces = stream(tokenizer, *(tokenizer.encode(text, add_special_tokens=False) for text in (prompt, answer)))
    assert [piece for piece in pieces if piece] == list(answer)


@QUICK
@given(ids=st.lists(st.integers(0, 299)))
def test_any_tokens_stream_to_what_they_decode_to(checkpoint, ids):
    tokenizer = Tokenizer(checkpoint)
    assert "".join(stream(tokenizer, [], ids)) == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_sentencepiece_answer_keeps_its_spaces(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, unk_token="s"))
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert "".join(stream(Tokenizer(tmp_path), [0], [1, 2, 3, 0])) == " twos one"


@pytest.mark.parametrize("prompt", ["a😀😀", "a😀\n\n\n", "😀é😀é"])
@pytest.mark.parametrize("answer", ["😀a", "\na"])
def test_byte_fallback_survives_any_end_of_the_prompt(tmp_path, prompt, answer):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert "".join(stream(Tokenizer(tmp_path), backend.encode(prompt).ids, backend.encode(answer).ids)) == answer


def test_tokens_that_only_the_config_declares_are_added(editable):
    declared = {"259": {"content": "<think>", "special": False}, "260": {"content": "<pad>", "special": True}}
    edit_json(editable / "tokenizer_config.json", added_tokens_decoder=declared)
    tokenizer = Tokenizer(editable)
    ids = tokenizer.encode("a<think><pad>", add_special_tokens=True)
    assert ids == transformers.AutoTokenizer.from_pretrained(editable).encode("a<think><pad>")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "a<think>"

    edit_json(editable / "tokenizer_config.json", added_tokens_decoder={"280": {"content": "<think>"}})
    with pytest.raises(ValueError, match="cannot take id 280"):
        Tokenizer(editable)


@pytest.mark.parametrize("stored", [CHAT_TEMPLATE, [{"name": "default", "template": CHAT_TEMPLATE}], None])
def test_a_template_renders_as_in_transformers_wherever_it_is_stored(checkpoint, editable, stored):
    if stored:
        (editable / "chat_template.jinja").unlink()
        edit_json(editable / "tokenizer_config.json", chat_template=stored, bos_token={"content": "<s>"})
    judge = transformers.AutoTokenizer.from_pretrained(checkpoint)
    expected = judge.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert Tokenizer(editable).chat_template.render(MESSAGES) == expected


def test_templates_have_the_helpers_of_transformers(checkpoint):
    source = """{% for message in messages %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% break %}
{% endfor %}{{ tools is none }} {{ strftime_now('%Y') | length }}"""
    judge = transformers.AutoTokenizer.from_pretrained(checkpoint)
    expected = judge.apply_chat_template(MESSAGES, chat_template=source, tokenize=False)
    assert ChatTemplate(source, {}).render(MESSAGES) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [("{{ messages.__class__.__mro__ }}", "unsafe"), ("{{ raise_exception('no') }}", "no"), ("{% if %}", "Jinja")],
)
def test_a_template_is_sandboxed_and_its_faults_are_reported(source, cause):
    with pytest.raises(ValueError, match=f"chat template.*{cause}"):
        ChatTemplate(source, {}).render(MESSAGES)


def test_truncation_left_in_the_tokenizer_file_cuts_no_prompt(editable):
    backend = tokenizers.Tokenizer.from_file(str(editable / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.save(str(editable / "tokenizer.json"))
    assert len(Tokenizer(editable).encode("x" * 50, add_special_tokens=False)) == 50
