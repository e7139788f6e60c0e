"""What LLaMA-Factory, TRL and Axolotl share: transformers' Trainer, PEFT, `datasets`, DeepSpeed and accelerate."""
