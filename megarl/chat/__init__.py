"""Conversations: their messages, how a chat template renders them, and how a reply is parsed."""
