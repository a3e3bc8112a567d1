"""GPT-2, Llama and Mixtral, as lists of units under their Hugging Face names."""
