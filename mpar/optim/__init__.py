"""Everything after backward: reducing gradients, the norm, AdamW under ZeRO, and the loss scale."""
