"""A small tokenizer, as transformers saves one."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SENTENCES = [f"The {who} {does} the boats before noon." for who in ("baker", "pilot") for does in ("paints", "counts")]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE):
    """Its ids are below 320. It puts <s>, which is 1, before a text; </s> is 2 and <end> is 3."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings = {"special_tokens": ["<pad>", "<s>", "</s>", "<end>"], "show_progress": False}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(SENTENCES, trainers.BpeTrainer(vocab_size=310, initial_alphabet=alphabet, **settings))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer
