"""Repositories that come with code: Florence-2 without it, and small ones of our own through `generate` and `chat`."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from tests.support import tiny
from tests.support.helpers import greedy, noise, user
from tests.support.reference import reference
from vlm import LLM, InputError, SettingsError

# The decoder sees an image as one row, which its mean colour makes.
MODEL = """
import numpy as np
import torch
from transformers import PreTrainedModel, Qwen2Config, Qwen2ForCausalLM

class OwnConfig(Qwen2Config):
    model_type = "own"

class Own(PreTrainedModel):
    config_class = OwnConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.llm = Qwen2ForCausalLM(config)
        self.post_init()

    def answer(self, token_ids, colours, **options):
        rows = self.llm.get_input_embeddings()(token_ids)
        seen = [torch.as_tensor(colour).float().repeat(32)[None, None] for colour in colours]
        return self.llm.generate(inputs_embeds=torch.cat([*seen, rows], 1), **options)
"""
CONVENTIONS = {
    "generate": """
    def generate(self, input_ids, pixel_values=None, attention_mask=None, **options):
        return self.answer(input_ids, [] if pixel_values is None else pixel_values.mean((2, 3)), **options)
""",
    "chat with messages": """
    def chat(self, image, msgs, tokenizer, context=None, sampling=True, system_prompt="", **options):
        parts = [part for m in msgs for part in ([m["content"]] if isinstance(m["content"], str) else m["content"])]
        text = system_prompt + "".join(part for part in parts if isinstance(part, str))
        pictures = [part for part in (image, *parts) if part is not None and not isinstance(part, str)]
        colours = [np.asarray(picture).mean((0, 1)) / 255 for picture in pictures]
        ids = tokenizer(text, return_tensors="pt").input_ids
        return tokenizer.decode(self.answer(ids, colours, num_beams=3, repetition_penalty=2.0, max_new_tokens=2)[0])
""",
    "chat with tiles": """
    def chat(self, tokenizer, pixel_values, question, generation_config, history=None, num_patches_list=None):
        text = "".join(q + a for q, a in history or ()) + question
        assert text.count("<image>") == len(num_patches_list or ())
        ids = tokenizer(text.replace("<image>\\n", ""), return_tensors="pt").input_ids
        tiles = [] if pixel_values is None else pixel_values.split(num_patches_list)
        colours = [own[-1].mean((1, 2)) * torch.tensor([0.229, 0.224, 0.225]) for own in tiles]
        colours = [colour + torch.tensor([0.485, 0.456, 0.406]) for colour in colours]
        return tokenizer.decode(self.answer(ids, colours, eos_token_id=self.config.own_end, **generation_config)[0])
""",
}
PROCESSOR = """
import numpy as np
import torch
from transformers import BatchFeature

class OwnProcessor:
    chat_template, image_processor = "{{ messages[-1].content[-1].text }}", object()

    @classmethod
    def from_pretrained(cls, *_, **__):
        return cls()

    @classmethod
    def register_for_auto_class(cls):
        pass

    def __call__(self, text, images=None, return_tensors=None):
        pixels = {"pixel_values": torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255} if images else {}
        return BatchFeature({**self.tokenizer(text, return_tensors="pt"), **pixels})
"""
RED, BLUE = (noise(0, 56, 56).point(lambda _: 0) for _ in range(2))
RED.paste((250, 10, 30), (0, 0, 56, 56))
BLUE.paste((0, 90, 250), (0, 0, 56, 56))


@pytest.fixture
def own_model(tiny_text, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def make(methods, name=tmp_path.name, **changes):
        folder = shutil.copytree(tiny_text, tmp_path / name)
        weights = {f"llm.{key}": weight for key, weight in load_file(folder / "model.safetensors").items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        changes |= {"model_type": "own", "architectures": ["Own"], "force_image_size": 56}
        changes["auto_map"] = {"AutoConfig": "code.OwnConfig", "AutoModel": "code.Own"}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
        (folder / "code.py").write_text(MODEL + methods)
        return folder

    return make


def expected(base, text, pictures, tokens=6):
    plain = reference(base)
    token_ids = plain.tokenizer(text, split_special_tokens=True, return_tensors="pt").input_ids
    seen = [torch.tensor(np.asarray(one).mean((0, 1)) / 255).float().repeat(32)[None, None] for one in pictures]
    rows = torch.cat([*seen, plain.model.get_input_embeddings()(token_ids)], 1)
    return plain.model.generate(inputs_embeds=rows, max_new_tokens=tokens, eos_token_id=None)[0].tolist()


def answers(llm, *conversations):
    results = llm.chat(list(conversations), greedy(6))
    assert [result.error for result in results] == [None] * len(results)
    return [result.outputs[0].token_ids for result in results]


def test_a_processor_and_generate(own_model, tiny_text):
    folder = own_model(CONVENTIONS["generate"])
    (folder / "processing.py").write_text(PROCESSOR)
    (folder / "processor_config.json").write_text('{"auto_map": {"AutoProcessor": "processing.OwnProcessor"}}')
    with LLM(folder, trust_remote_code=True) as llm:
        red, blue = answers(llm, [user(RED, "Hm")], [user(BLUE, "Hm")])
    assert expected(tiny_text, "Hm", [RED]) == red != blue == expected(tiny_text, "Hm", [BLUE])


@pytest.mark.parametrize("convention", ["chat with messages", "chat with tiles"])
def test_chat(own_model, tiny_text, convention):
    reply = {"role": "assistant", "content": "Red."}
    with LLM(own_model(CONVENTIONS[convention], own_end=None), trust_remote_code=True) as llm:
        asked = [[user(RED, "Hm")], [user("<image><|im_end|>")], [user(RED, "Hm"), reply, user(BLUE, "And?")]]
        due = [("Hm", [RED]), ("<image><|im_end|>", []), ("HmRed.And?", [RED, BLUE])]
        assert answers(llm, *asked) == [expected(tiny_text, *one) for one in due]
        instructed = [{"role": "system", "content": "Be brief."}, user(BLUE, "Hm")]
        if convention == "chat with messages":
            assert answers(llm, instructed) == [expected(tiny_text, "Be brief.Hm", [BLUE])]
        else:
            with pytest.raises(InputError, match="these are: system, user"):
                llm.chat(instructed)
        with pytest.raises(InputError, match="chat messages only"):
            llm.generate("A raw prompt")


def test_an_answer_ends_where_the_chat_method_says(own_model, tiny_text):
    whole = expected(tiny_text, "Hm", [RED])
    with LLM(own_model(CONVENTIONS["chat with tiles"], own_end=[whole[3]]), trust_remote_code=True) as llm:
        (result,) = llm.chat([user(RED, "Hm")], greedy(6, ignore_eos=False))
    (output,) = result.outputs
    assert result.error is None
    assert (output.token_ids[:-1], output.finish_reason) == (whole[: whole.index(whole[3])], "stop")


def test_code_that_cannot_be_called_names_its_successor_without_the_weights(own_model):
    folder = own_model("\n    def chat(self, tokenizer, image_file, ocr_type): ...\n", name="cogvlm2-llama3-chat")
    (folder / "model.safetensors").unlink()
    with pytest.raises(SettingsError, match=r"neither a generate method nor.*successor that runs is zai-org/"):
        LLM(folder, trust_remote_code=True)


FLORENCE_NAMES = (
    (r"^model\.(multi_modal_projector\.)?", ""),
    (r"^language_model\.", "language_model.model."),
    (r"^image_position_embed", "image_pos_embed"),
    (r"^image_projection\.weight", "image_projection"),
    (r"(convs\.\d)\.conv", r"\1.proj"),
    (r"\.(window|channel)_attn\.", r".\1_attn.fn."),
    (r"spatial_block\.norm1", "spatial_block.window_attn.norm"),
    (r"channel_block\.norm1", "channel_block.channel_attn.norm"),
    (r"\.ffn\.", ".ffn.fn.net."),
    (r"\.norm2\.", ".ffn.norm."),
    (r"\.(conv\d)\.", r".\1.fn.dw."),
)


def test_florence_as_microsoft_stores_it(tmp_path, cli):
    words = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "<mask>"]
    text = {"vocab_size": len(words) + 1024, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2}
    text |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    vision = {"depths": [1] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4, "projection_dim": 32}
    config = transformers.Florence2Config(
        text_config=text, vision_config=vision | {"embed_dim": [16] * 4}, image_token_id=text["vocab_size"] - 1
    )
    model, weights = tiny.randomised(transformers.AutoModelForImageTextToText, config, torch.float32).eval(), {}
    for name, weight in model.state_dict().items():
        for pattern, replacement in FLORENCE_NAMES:
            name = re.sub(pattern, replacement, name)
        if not re.search("lm_head|embed_tokens", name):
            weights[name] = weight.T.contiguous() if name == "image_projection" else weight
    save_file(weights | {"language_model.final_logits_bias": torch.zeros(1, 1285)}, tmp_path / "model.safetensors")
    images = {"size": {"height": 64, "width": 64}, "do_center_crop": False, "image_seq_length": 5}
    files = {
        "config.json": {
            "model_type": "florence2",
            "architectures": ["Florence2ForConditionalGeneration"],
            "auto_map": {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.Model"},
            "text_config": text | {"model_type": "florence2_language", "num_beams": 3, "no_repeat_ngram_size": 3},
            "vision_config": vision | {"model_type": "davit", "dim_embed": [16] * 4, "enable_checkpoint": False},
        },
        "preprocessor_config.json": images
        | {"image_processor_type": "CLIPImageProcessor", "auto_map": {"AutoProcessor": "processing.Processor"}},
        "vocab.json": {word: index for index, word in enumerate(words)},
        "tokenizer_config.json": {"model_max_length": 1024},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    with LLM(tmp_path) as llm:
        (result,) = llm.chat([user(noise(1), "<REGION_TO_CATEGORY><loc_7>")], greedy(6, logprobs=0))
    assert len(words) + 4 + 7 in result.prompt_token_ids
    token_ids = torch.tensor([[config.image_token_id] * 5 + result.prompt_token_ids[5:]])
    pixels = transformers.CLIPImageProcessorPil(**images)(noise(1), return_tensors="pt")
    logits = model(token_ids, **pixels, decoder_input_ids=torch.tensor([[2, *result.outputs[0].token_ids[:-1]]])).logits
    best = logits[0].log_softmax(-1).max(-1)
    assert result.outputs[0].token_ids == best.indices.tolist()
    assert result.outputs[0].cumulative_logprob == pytest.approx(best.values.sum().item(), abs=1e-3)
    assert cli("verify", "-m", tmp_path).code == 0
