"""Drafts of the next tokens, checked in the same pass as everything else."""
