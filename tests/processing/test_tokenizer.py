import pytest
import tokenizers

from halimede.processing.tokenizer import load_tokenizer
from halimede.protocol.errors import LoadError
from tests.checkpoints import edit_json

TEXT = "<|im_start|>the cat, 猫 🐈\n  and 12 dogs"


@pytest.mark.parametrize(
    "change",
    [
        None,
        {"tokenizer_class": "NoSuchTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True},
        {"extra_special_tokens": ["<|im_start|>", "cat"]},
    ],
)
def test_ids_are_those_of_tokenizer_json_whatever_its_config_says(folder, change):
    if change is None:
        (folder / "tokenizer_config.json").unlink()
    else:
        edit_json(folder / "tokenizer_config.json", **change)
    direct = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert load_tokenizer(folder).encode(TEXT) == direct.encode(TEXT).ids


def test_stored_truncation_and_padding_are_off(folder):
    whole = load_tokenizer(folder).encode(TEXT)
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.enable_truncation(4)
    stored.enable_padding(length=200)
    stored.save(str(folder / "tokenizer.json"))
    assert load_tokenizer(folder).encode(TEXT) == whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_reads_the_same(folder, encoding):
    whole, file = load_tokenizer(folder).encode(TEXT), folder / "tokenizer.json"
    file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert load_tokenizer(folder).encode(TEXT) == whole


def test_older_files_are_converted(folder):
    original = load_tokenizer(folder)
    original.backend.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert load_tokenizer(folder).encode(TEXT) == original.encode(TEXT)


def test_a_damaged_file_is_named_and_a_missing_one_is_no_tokenizer(folder):
    file = folder / "tokenizer.json"
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(LoadError, match=r"tokenizer\.json"):
        load_tokenizer(folder)
    file.unlink()
    assert load_tokenizer(folder) is None


def test_ids_past_the_tokenizer_decode_to_nothing(byte_level):
    assert byte_level.size == 1000
    assert byte_level.decode([1001, *byte_level.encode("ok"), 1002]) == "ok"
    assert byte_level.token_bytes(1002) == b""


def test_a_token_listed_only_in_the_config_has_the_id_that_transformers_gives(folder):
    from transformers import AutoTokenizer

    listed = {"1000": {"content": "<|turn_over|>", "special": True}, "1001": {"content": "<b>", "lstrip": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<|turn_over|>")
    ours, text = load_tokenizer(folder), "hi <b> there<|turn_over|>"
    assert ours.encode(text) == AutoTokenizer.from_pretrained(folder).encode(text)
    assert ours.eos_id == ours.encode(text)[-1] == 1000 and 1001 not in ours.special_ids
