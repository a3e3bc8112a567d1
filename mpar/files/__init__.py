"""Reading and writing files: text as people save it, safetensors, and golden packs."""
