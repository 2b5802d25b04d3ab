"""Resumable state that depends on no layout."""
