"""A long text is tokenized a window at a time, to the same tokens as all at once."""

import random
from pathlib import Path

import pytest
import transformers

from shardline.models.contract.template import Template
from shardline.models.contract.windows import WINDOW
from shardline.models.errors import InputError
from tests.support.tokenizing import byte_tokenizer, piece_tokenizer, wrap

LENGTH = 2 * WINDOW + 999


def mixed():
    chance = random.Random(0)
    words = ["the", " cat", "\n", "\n\n", "  ", "12345", "é", "漢字", "\N{GRINNING FACE}", "<", "=" * 50, "a" * 300]
    return "".join(chance.choices(words, k=WINDOW))[:LENGTH]


TEXTS = {
    "prose": ((Path(__file__).parents[2] / "README.md").read_text() * 99)[:LENGTH],
    "mixed": mixed(),
    "spaces": "a" + " " * LENGTH + "b",
    "one letter": "e" * LENGTH,
    "digits": "x" + "1234567" * (LENGTH // 7),
}


@pytest.fixture(scope="module", params=["pieces", "bytes", pytest.param("SmolVLM", marks=pytest.mark.weights)])
def tokenizer(request):
    if request.param == "SmolVLM":
        return transformers.AutoTokenizer.from_pretrained(request.getfixturevalue("smolvlm"))
    core = {"pieces": piece_tokenizer, "bytes": byte_tokenizer}[request.param](["<pad>", "<s>", "</s>"])
    return wrap(core, "<s>", "</s>", "<pad>")


@pytest.mark.parametrize("name", TEXTS)
def test_windows_give_the_tokens_of_the_whole(request, tokenizer, name):
    template, text, lengths = Template(tokenizer, "{{ messages }}"), TEXTS[name], []
    encode = template._encode
    template._encode = lambda window: lengths.append(len(window)) or encode(window)
    assert template.encode(template.escape(text)) == tokenizer.encode(text)
    # A Unigram model pairs the letters of one long word from its end, so no window's tokens hold without the rest.
    has_no_seam = (request.node.callspec.params["tokenizer"], name) == ("pieces", "one letter")
    assert (max(lengths) > 1.1 * WINDOW) == has_no_seam


def test_a_text_is_tokenized_no_further_than_the_context(tokenizer):
    template, lengths = Template(tokenizer, "{{ messages }}", context=100), []
    encode = template._encode
    template._encode = lambda window: lengths.append(len(window)) or encode(window)
    with pytest.raises(InputError, match="context of 100 tokens"):
        template.encode(TEXTS["prose"] * 10)
    assert sum(lengths) < 3 * WINDOW
