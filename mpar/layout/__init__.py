"""Who holds what. Pure arithmetic: nothing here communicates or allocates a tensor."""
