"""What each host runs to have its ranks started, watched and ended."""
