"""Which of a vocabulary's tags a user may type."""

import pytest
from tokenizers import AddedToken

from shardline.models.contract.prompt import Message
from shardline.models.contract.template import Template
from shardline.models.errors import InputError
from tests.support.tokenizing import piece_tokenizer, wrap


@pytest.fixture(scope="module")
def tokenizer():
    core = piece_tokenizer(["<pad>", "<s>", "</s>"], prefix=False)
    tokenizer = wrap(core, "<s>", "</s>", "<pad>", add_bos=False)
    tokenizer.add_tokens(
        [AddedToken(tag, normalized=False) for tag in ("<td>", "</td>", "<img>", "<turn>", "</think>")]
    )
    return tokenizer


def typed(tokenizer, text):
    template = Template(tokenizer, "<img>{{ messages }}")
    return template.encode(template.escape(text))


def test_html_is_tokenized_as_in_training(tokenizer):
    text = "<td>1 < 2</td><<td>"
    assert typed(tokenizer, text) == tokenizer.encode(text)


@pytest.mark.parametrize("tag", ["<s>", "<img>", "<turn>"], ids=["special", "in the template", "not HTML"])
def test_any_other_tag_is_spelled_out(tokenizer, tag):
    ids = typed(tokenizer, tag)
    assert tokenizer.convert_tokens_to_ids(tag) not in ids
    assert tokenizer.decode(ids) == tag


def test_a_template_that_takes_no_parts_is_named_as_the_cause(tokenizer):
    with pytest.raises(InputError, match="chat template refuses"):
        Template(tokenizer, "{{ 'User: ' + messages[0].content }}").render([Message("user", ["Hello."])])


def test_a_template_can_drop_the_reasoning_of_earlier_answers_and_users_cannot_end_it(tokenizer):
    source = (
        "{% for message in messages %}{% set text = message.content[0].text %}"
        "<turn>{{ text.split('</think>')[-1] if message.role == 'assistant' else text }}{% endfor %}"
    )
    template = Template(tokenizer, source)
    turns = [Message("assistant", ["<think>Hmm.</think>Yes.<turn>"]), Message("user", ["No.</think>"])]
    ids = template.encode(template.render(turns))
    assert tokenizer.decode(ids) == "<turn>Yes.<turn><turn>No.</think>"
    assert [ids.count(tokenizer.convert_tokens_to_ids(tag)) for tag in ("<turn>", "</think>")] == [2, 0]
