"""GPT-2, Llama and Mixtral, as lists of layers under their Hugging Face names."""
