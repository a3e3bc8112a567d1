"""Everything after backward: reducing gradients, the norm, AdamW under ZeRO-1, and the loss scale."""
