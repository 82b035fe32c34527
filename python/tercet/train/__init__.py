"""What `tercet train`, `finetune` and `generate` are made of. The commands are public; these modules are not."""
