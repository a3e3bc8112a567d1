"""Take a golden pack through transformers' Trainer, and record what it computes."""

import on_cpu
from recording import Recorder
from rows import padded_rows
from settings import load_model, make_parser, training_arguments
from transformers import Trainer, TrainingArguments

from mpar.golden import Dump, Reference


def train(trainer: Trainer, dump: Dump) -> None:
    if trainer.is_deepspeed_enabled:
        from with_deepspeed import EngineRecorder  # the other layouts run without DeepSpeed installed

        trainer.add_callback(EngineRecorder(trainer, dump))
    else:
        trainer.add_callback(Recorder(trainer, dump))
    trainer.train()
    # accelerate can drop a plugin without a word, so the log says what really ran.
    print("Trained", type(trainer.model_wrapped).__name__, "under", trainer.accelerator.distributed_type)
    on_cpu.leave()


def main() -> None:
    flags = make_parser(__doc__).parse_args()
    pack = Reference(flags.pack)
    # The arguments come before the model, which ZeRO-3 then shards while it loads.
    arguments = TrainingArguments(**training_arguments(pack, flags))
    on_cpu.prepare(flags)
    trainer = Trainer(load_model(pack, flags), arguments, train_dataset=padded_rows(pack))
    train(trainer, Dump(flags.dump))


if __name__ == "__main__":
    main()
