"""Small tokenizers and chat templates that behave like the published ones."""

import string
from collections.abc import Sequence

import transformers as hf
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

VOCAB = 512
LETTER_PAIRS = [first + second for first in "etaoinsrhldcum" for second in string.ascii_lowercase]
NEWLINE_RUNS = ["\n" * count for count in (2, 3, 4)]


def piece_tokenizer(specials: Sequence[str], pieces: Sequence[str] = (), prefix: bool = True) -> Tokenizer:
    """A SentencePiece look-alike: "▁" stands for a space and unknown characters become bytes."""
    vocab = [*specials, "<unk>", *pieces, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n"]
    vocab += [*string.digits, *string.ascii_letters, *string.punctuation, *LETTER_PAIRS]
    # As in real tokenizers, ordinary text never spells a special token: its letters score better.
    scored = [(piece, -1000.0 if piece in specials else -1.0 - i / VOCAB) for i, piece in enumerate(vocab[:VOCAB])]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=len(specials), byte_fallback=True))
    encode = [normalizers.Replace(" ", "▁")]
    decode = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix:
        encode.insert(0, normalizers.Prepend("▁"))
        decode.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encode), decoders.Sequence(decode)
    tokenizer.add_special_tokens([*specials, "<unk>"])
    return tokenizer


def byte_tokenizer(specials: Sequence[str]) -> Tokenizer:
    """A byte-level BPE whose special tokens take the last ids of the vocabulary."""
    pairs = LETTER_PAIRS[: VOCAB - 256 - len(specials)]
    vocab = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocab)}, [tuple(pair) for pair in pairs]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials))
    return tokenizer


def wrap(core: Tokenizer, bos: str, eos: str, pad: str, add_bos: bool = True, **named: str) -> hf.TokenizersBackend:
    """Name the special tokens. Those that `core` lacks get the next free ids, in order."""
    core.add_special_tokens([AddedToken(token, normalized=False) for token in named.values()])
    if add_bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    return hf.TokenizersBackend(
        tokenizer_object=core, bos_token=bos, eos_token=eos, pad_token=pad, extra_special_tokens=named
    )


def token_ids(tokenizer: hf.TokenizersBackend, *names: str) -> dict[str, int]:
    return {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names or ("bos", "eos", "pad")}


def chat_template(start: str, head: str, tail: str, reply: str, **media: str) -> str:
    """Render `start`, then each turn as `head`, content, `tail`; `head` and `tail` may refer to `m.role`."""
    markers = "".join(f"{{% elif part.type == '{kind}' %}}{marker}" for kind, marker in media.items())
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'text' %}}{{{{ part.text }}}}{markers}{{% endif %}}{{% endfor %}}{{% endif %}}"
    )
    template = (
        f"{start}{{% for m in messages %}}{head}{content}{tail}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{reply}{{% endif %}}"
    )
    # A bare newline after a Jinja block tag would be trimmed away.
    return template.replace("\n", "{{ '\\n' }}")
