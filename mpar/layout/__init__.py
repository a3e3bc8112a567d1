"""Who holds what. Pure arithmetic: nothing here communicates or allocates a tensor."""

BUCKET_BYTES = 32 * 2**20  # by default, a flat buffer of parameters closes at this size
