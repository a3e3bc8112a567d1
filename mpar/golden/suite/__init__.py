"""The conformance suite: fixed, named packs, each of which aims at one kind of published fault.

cases.py is the table, writing.py makes the packs, and verdicts.py judges a candidate for each. On the disk, in
suite format 1, a suite is

    suite.json
        `format` (`mpar-suite`), `format_version`, the suite's own `version`, and `cases`, each with its `fault`,
        `layouts`, `report` and `needs`
    NAME/
        an ordinary pack, in float32. It has no tolerances, since to measure them takes a BLAS, whose bits differ from
        one machine to the next
    NAME/step-N.masks.safetensors
        only with dropout: for each attention module, which probabilities are kept, as [batch, heads, query, key]
"""

FORMAT, FORMAT_VERSION = "mpar-suite", 1
