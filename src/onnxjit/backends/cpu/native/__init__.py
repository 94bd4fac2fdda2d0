"""Generated code that is the same for every plan: the entry, the steps and the threads."""
