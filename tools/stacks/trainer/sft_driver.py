"""Take a golden pack of packed documents through TRL's SFTTrainer, which has its own collator and its own loss."""

import on_cpu
from datasets import Dataset, concatenate_datasets
from driver import train
from rows import documents_by_sample
from settings import load_model, make_parser, training_arguments
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer, pack_dataset

from mpar.golden import Dump, Reference


def packed_rows(pack: Reference) -> Dataset:
    """`packing=True` would move documents to other steps, so its packer gets one sample's documents at a time."""
    rows = []
    for documents in documents_by_sample(pack):
        rows.append(pack_dataset(Dataset.from_list(documents), pack.options["seq_len"], "bfd"))
    return concatenate_datasets(rows)


def padding_tokenizer() -> PreTrainedTokenizerFast:
    """The rows are already ids, so the tokenizer only names the padding."""
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"<pad>": 0})), pad_token="<pad>")


def main() -> None:
    flags = make_parser(__doc__).parse_args()
    pack = Reference(flags.pack)
    arguments = SFTConfig(max_length=None, **training_arguments(pack, flags))
    on_cpu.prepare(flags)
    model = load_model(pack, flags)
    trainer = SFTTrainer(model, arguments, train_dataset=packed_rows(pack), processing_class=padding_tokenizer())
    train(trainer, Dump(flags.dump))


if __name__ == "__main__":
    main()
