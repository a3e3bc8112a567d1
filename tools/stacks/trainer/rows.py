"""A pack's batches as the rows of a data set, in the pack's order."""

import torch

from mpar.golden import Reference

IGNORE = -100


def padded_rows(pack: Reference) -> list[dict[str, torch.Tensor]]:
    """A pack's labels are already shifted, and the Trainer's models shift them again. One more column undoes that."""
    rows = []
    for step in pack.steps(torch.tensor):
        for tokens, targets in zip(step.inputs["input_ids"], step.labels, strict=True):  # each [seq]
            row = {
                "input_ids": torch.cat([tokens, torch.tensor([0])]),  # [seq + 1], like the others
                "labels": torch.cat([torch.tensor([IGNORE]), targets]),
                "position_ids": torch.arange(len(tokens) + 1),  # Ulysses requires them
                # The mask keeps the new column out of the balance loss.
                "attention_mask": torch.cat([torch.ones_like(tokens), torch.tensor([0])]),
            }
            rows.append(row)
    return rows


def documents_by_sample(pack: Reference) -> list[list[dict[str, list[int]]]]:
    """Each sample of a pack of packed documents, taken apart again. Its documents must be whole."""
    samples = []
    for step in pack.steps(torch.tensor):
        batch = zip(step.inputs["input_ids"], step.inputs["position_ids"], step.labels, strict=True)
        for tokens, positions, targets in batch:  # each [seq]
            if targets[-1] != IGNORE:
                raise ValueError("a document goes on in the next sample; use data whose documents fill each sample")
            labels = targets.roll(1)  # undoes the pack's shift
            starts = torch.nonzero(positions == 0).flatten().tolist()
            ends = [*starts[1:], len(tokens)]
            documents = []
            for start, end in zip(starts, ends, strict=True):
                documents.append({"input_ids": tokens[start:end].tolist(), "labels": labels[start:end].tolist()})
            samples.append(documents)
    return samples
