"""All of mpar that imports torch. Nothing else imports this folder, so mpar runs without PyTorch."""
