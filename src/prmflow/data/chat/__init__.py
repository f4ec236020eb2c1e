"""Chats in the shapes that people export, read as a question and steps. Training and scoring both read them here."""
