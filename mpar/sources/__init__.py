"""What `--model`, `--data` and `--tokenizer` name: presets, users' files and hub ids."""
