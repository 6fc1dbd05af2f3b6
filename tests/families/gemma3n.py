"""A tiny Gemma 3n."""

import transformers as hf

from tests.support.conversations import ask, sound
from tests.support.subject import GQA_DECODER, SCALES, Subject
from tests.support.tokenizing import NEWLINE_RUNS, VOCAB, piece_tokenizer, token_ids, wrap

# Nine seconds, where the published 188 make thirty.
AUDIO_ROWS = 57
# As the published one does, this puts only the first part of a system message at the start of the next turn, trims
# each text, and insists that the user and the model take turns.
TEMPLATE = (
    "<bos>{% set system = messages[0].role == 'system' %}{% for m in messages[system | int:] %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "<start_of_turn>{{ m.role | replace('assistant', 'model') ~ '\\n' }}"
    "{{ messages[0].content[0].text + '\\n\\n' if system and loop.first }}"
    "{% for part in m.content %}{{ part.text | trim if part.type == 'text' else '<%s_soft_token>' % part.type }}"
    "{% endfor %}<end_of_turn>{{ '\\n' }}{% endfor %}<start_of_turn>model{{ '\\n' }}"
)


class Gemma3n(Subject):
    cases = ("text", "images", "turns", "audio", "short audio", "image and audio")

    def parts(self, folder):
        starts = ["<start_of_turn>", "<start_of_image>", "<start_of_audio>"]
        core = piece_tokenizer(["<pad>", "<bos>", "<end_of_turn>", *starts], NEWLINE_RUNS, prefix=False)
        named = {}
        for kind in ("image", "audio"):
            # Past the text vocabulary, each embedder has four ids.
            core.add_special_tokens([f"<end_of_{kind}>", f"<{kind}_soft_token>", f"<{kind}_2>", f"<{kind}_3>"])
            named |= {f"bo{kind[0]}_token": f"<start_of_{kind}>", f"eo{kind[0]}_token": f"<end_of_{kind}>"}
            named[f"{kind}_token"] = f"<{kind}_soft_token>"
        tokenizer = wrap(core, "<bos>", "<end_of_turn>", "<pad>", **named)
        text = {
            "vocab_size": VOCAB + 8,
            "vocab_size_per_layer_input": VOCAB,
            "hidden_size_per_layer_input": 16,
            "head_dim": 16,
            "sliding_window": 8,
            "laurel_rank": 8,
        }
        # timm fixes the tower's depth and its 2048 output channels. Its other widths can shrink to 8.
        vision = {"model_args": {"channel_multiplier": 0.01, "stem_size": 8, "msfa_output_resolution": 4}}
        audio = {"hidden_size": 32, "conf_num_attention_heads": 4, "conf_num_hidden_layers": 2}
        config = hf.Gemma3nConfig(
            text_config=GQA_DECODER | token_ids(tokenizer) | text | layers(6, shared=2),
            vision_config=vision | {"vocab_offset": VOCAB, "vocab_size": 4},
            audio_config=audio | {"sscp_conv_channel_size": [8, 4], "vocab_offset": VOCAB + 4, "vocab_size": 4},
            vision_soft_tokens_per_image=16,
            audio_soft_tokens_per_image=AUDIO_ROWS,
            **token_ids(tokenizer, "boi", "eoi", "image", "boa", "eoa", "audio"),
        )
        return config, hf.Gemma3nProcessor(
            hf.Gemma3nAudioFeatureExtractor(),
            hf.SiglipImageProcessor(size={"height": 128, "width": 128}, do_normalize=False),
            tokenizer,
            chat_template=TEMPLATE,
            audio_seq_length=AUDIO_ROWS,
            image_seq_length=16,
        )

    def scales(self):
        return {
            # Embeddings are multiplied by the square root of their width.
            "*embed_tokens*": (0.0, 0.2),
            # Mixed signs in the last norm stop a tied head from echoing its input token.
            "*language_model.norm.weight": (0.0, 1.5),
            # MobileNet's 84 blocks amplify rounding errors unless their residual branches stay small.
            "*blocks.0.[12].bn2.weight": (0.1, 0.02),
            "*blocks.?.0.layer_scale.gamma": (1.0, 0.2),
            "*layer_scale.gamma": (0.05, 0.01),
            # Large enough to matter, small enough not to take over.
            "*modality_router.weight": (0.0, 4.0),
            "*prediction_coefs.weight": (0.0, 0.15),
            "*per_dim_scale": (0.0, 0.5),
            # Attention is not scaled by the head's width.
            "*q_norm.weight": (0.7, 0.15),
        } | SCALES

    def publish(self, tensors):
        """Layers that borrow keys and values still have weights for them, which nothing may read."""
        name = "model.language_model.layers.{}.self_attn.{}.weight".format
        borrowers = [n for n in range(100) if name(n, "q_proj") in tensors and name(n, "k_proj") not in tensors]
        parts = ("k_proj", "v_proj", "k_norm")
        return tensors | {name(layer, part): -tensors[name(0, part)] for layer in borrowers for part in parts}

    def published_config(self):
        """Gemma 3n E4B, whose sizes are transformers' defaults."""
        text = {"intermediate_size": [16384] * 35, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None}
        return {"model_type": "gemma3n", "text_config": text}

    def enlarge(self, config):
        super().enlarge(config)
        text = config.text_config
        text.update(layers(8, shared=4) | {"intermediate_size": [text.intermediate_size] * 8, "sliding_window": 512})

    def conversations(self):
        # transformers pads a request's clips to one length, which changes their ends, so these two are equally long.
        two = [("system", ["Be brief."]), *ask(sound(3, seconds=1), "or", sound(4, seconds=1))]
        return super().conversations() | {"system and two clips": two}


def layers(count, shared):
    return {
        "num_hidden_layers": count,
        "num_kv_shared_layers": shared,
        "layer_types": ["sliding_attention", "full_attention"] * (count // 2),
        "activation_sparsity_pattern": [0.95] * 2 + [0.0] * (count - 2),
    }


SUBJECT = Gemma3n()
