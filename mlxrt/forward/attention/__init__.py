"""Our own attention, over the slabs of a pass's sessions."""
