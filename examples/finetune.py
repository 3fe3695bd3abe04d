"""Fine-tunes a Hugging Face MoE model on a text file, with the stock Trainer and balanced experts.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py MODEL TEXT_FILE OUTPUT_FOLDER

It uses a GPU for each process if there are any, and else the CPU. The lines that end in `# lplb`
are all that balancing adds to the library's own expert parallelism.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DistributedConfig,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

import lplb_ext

SEQUENCE_LENGTH = 128


def main(name: str, text_file: str, output: str) -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    lplb_ext.transformers.register()  # lplb
    sharding = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation="lplb")  # lplb
    model = AutoModelForCausalLM.from_pretrained(name, distributed_config=sharding)

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(Path(text_file).read_text(encoding="utf-8")).input_ids)
    rows = tokens.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    arguments = TrainingArguments(
        output,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, default_data_collator, dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
