"""One model type against plain transformers in float32: with images, in a batch, in chunks, and on warm caches."""

import torch
import transformers

from tests.support.helpers import greedy, noise
from tests.support.recipes import RECIPES
from vlm import LLM
from vlm.models.fallback import tiny_models

LIMIT = 1e-4
NEW_TOKENS = 6
WIDE, TALL = noise(1, 170, 110), noise(2, 90, 150)
QUESTIONS = [
    ("Here are ", WIDE, " and ", TALL, " two pictures."),
    ("No picture, but more text than a window holds.",),
    ("See ", WIDE, "What is it?"),
    ("See ", WIDE, "What else?"),
    ("See ", noise(3, 170, 110), "What is it?"),
]


class Case:
    def __init__(self, folder, name):
        self.folder, self.recipe = folder, RECIPES[name]
        self.processor = tiny_models.make(folder, name.split()[0], self.recipe)
        self.has_vision = hasattr(self.processor, "image_processor")
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        counts = {1} if "most_images" in self.recipe else {0, 1, 2}
        texts = [(" ".join(part for part in parts if isinstance(part, str)),) for parts in QUESTIONS[:4]]
        self.questions = [q for q in QUESTIONS if len(_images(q)) in counts] if self.has_vision else texts
        self.expect(folder)

    def expect(self, folder):
        """Takes the answers of this checkpoint in transformers as the right ones."""
        config = transformers.AutoConfig.from_pretrained(folder)
        loader = "ImageTextToText" if self.has_vision else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        auto = getattr(transformers, f"AutoModelFor{loader}")
        model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self.expected = [self._reference(model, parts) for parts in self.questions]

    @torch.inference_mode()
    def _reference(self, model, parts):
        text, images = self.tokenizer.apply_chat_template(_messages(parts), tokenize=False), _images(parts)
        if images:
            grouped, options = [images] if len(images) > 1 else images, self.recipe.get("options", {})
            inputs = self.processor(text=[text], images=grouped, return_tensors="pt", **options)
        else:
            inputs = self.tokenizer(text, return_tensors="pt")
        inputs.pop("labels", None)
        options = {
            "eos_token_id": None,
            "forced_eos_token_id": None,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        output = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS, **options)
        return inputs["input_ids"][0].tolist(), torch.cat(output.logits)

    def run(self, **settings):
        """The engine's description, and the largest error of a log-probability as a share of the largest logit."""
        worst = 0
        usual = {"max_tokens_per_batch": 23, "block_size": 4, "mm_processor_kwargs": self.recipe.get("options")}
        with LLM(self.folder, **usual | settings) as llm:
            for _ in range(2):
                results = llm.chat(
                    list(map(_messages, self.questions)), greedy(NEW_TOKENS, logprobs=-1), use_tqdm=False
                )
                for result, (prompt, logits) in zip(results, self.expected, strict=True):
                    if result.error:
                        raise result.error
                    assert result.prompt_token_ids == prompt
                    ours = torch.tensor(
                        [[step[i].logprob for i in range(logits.shape[1])] for step in result.outputs[0].logprobs]
                    )
                    worst = max(worst, float((ours - logits.log_softmax(-1)).abs().max() / logits.abs().max()))
            description, self.stats = llm._client.describe(), llm.stats()
        if self.has_vision:
            assert (self.expected[-1][1][0] - self.expected[-3][1][0]).abs().max() > 1e-3, "the image must matter"
        return description, worst


def _images(parts):
    return [part for part in parts if not isinstance(part, str)]


def _messages(parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]
